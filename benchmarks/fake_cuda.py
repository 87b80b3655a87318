"""Lower a function for an H100 that is not there, and compile its Triton kernels.

This leans on the insides of the torch and Triton that the Makefile pins. Nothing is run.
"""

import ast
import contextlib
import ctypes
import subprocess
import tempfile
from pathlib import Path
from types import SimpleNamespace
from typing import NamedTuple
from unittest.mock import patch

import torch
import triton
from torch._dynamo.device_interface import CudaInterface
from torch._inductor import config
from torch._inductor.codecache import PyCodeCache
from torch._inductor.fx_passes.joint_graph import UniformValueConstantFolder as Folder
from torch._inductor.graph import GraphLowering
from torch._inductor.runtime import triton_helpers
from torch._subclasses import FakeTensorMode
from torch.utils._python_dispatch import TorchDispatchMode
from torch.utils._pytree import tree_map_only
from triton.backends.compiler import GPUTarget

CARD = SimpleNamespace(
    name="NVIDIA H100",
    gcnArchName="",
    major=9,
    minor=0,
    multi_processor_count=132,
    regs_per_multiprocessor=65536,
    max_threads_per_multi_processor=2048,
    max_threads_per_block=1024,
    warp_size=32,
    total_memory=80 * 2**30,
    L2_cache_size=50 * 2**20,
)
# Even a fake tensor switches to its device, for which a CPU build of torch has no code.
_GUARD = """
#include <c10/core/impl/DeviceGuardImplInterface.h>
C10_REGISTER_GUARD_IMPL(CUDA, c10::impl::NoOpDeviceGuardImpl<c10::DeviceType::CUDA>);
"""


class Lowered(NamedTuple):
    #: The source of each Triton kernel, by name.
    kernels: dict[str, str]
    #: What one run of the program calls, such as "triton_poi_0.run" or "extern_kernels.mm".
    calls: list[str]
    source: str


class _Generated(BaseException):
    """Carries the program out of torch before it is loaded. No handler there catches this."""


class _OnHost(TorchDispatchMode):
    def __torch_dispatch__(self, function, types, args=(), kwargs=None):
        args, kwargs = tree_map_only(torch.device, lambda _: torch.device("cpu"), (args, kwargs))
        return function(*args, **(kwargs or {}))


def _on_host(method):
    def moved(*arguments):
        with _OnHost():
            return method(*arguments)

    return moved


@contextlib.contextmanager
def pretended():
    """Within this, `lower` and `compile_kernel` work. The caches start empty."""

    def leave(source):
        raise _Generated(source)

    target = GPUTarget("cuda", 10 * CARD.major + CARD.minor, CARD.warp_size)
    triton.runtime.driver.set_active(SimpleNamespace(get_current_target=lambda: target))
    card = staticmethod(lambda *_: CARD)
    with (
        tempfile.TemporaryDirectory() as folder,
        patch.dict("os.environ", TORCHINDUCTOR_CACHE_DIR=folder, TRITON_CACHE_DIR=folder),
        patch.multiple(
            torch.cuda,
            _lazy_init=lambda: None,
            current_device=lambda: 0,
            get_device_properties=lambda *_: CARD,
        ),
        patch.multiple(CudaInterface, get_device_properties=card, is_available=lambda *_: True),
        patch.object(CudaInterface.Worker, "get_device_properties", card),
        patch.object(triton_helpers, "set_driver_to_gpu", lambda: None),
        # Constants are folded on real tensors, of which only the values are kept.
        patch.object(Folder, "__init__", _on_host(Folder.__init__)),
        patch.object(Folder, "run", _on_host(Folder.run)),
        # A table of constants is copied to the card once, while compiling.
        patch.object(GraphLowering, "constant_name", lambda _, name, device: name),
        patch.object(GraphLowering, "save_output_code", leave),
        config.patch(compile_threads=1, fx_graph_cache=False, use_static_cuda_launcher=False),
        config.patch(shape_padding=False),  # Inductor would decide by timing products on the card.
    ):
        _load_guard(Path(folder) / "guard.so")
        yield


def _load_guard(library):
    root = Path(torch.__file__).parent
    flags = ["-std=c++20", "-shared", "-fPIC", f"-I{root}/include", f"-L{root}/lib"]
    command = [config.cpp.cxx[-1], *flags, "-xc++", "-", "-lc10", "-o", library]
    subprocess.run(command, input=_GUARD, text=True, check=True)
    ctypes.CDLL(str(library))


def lower(function, *arguments):
    """The program that Inductor writes for `function`, were the tensors on the card."""

    def on_card(a):
        return torch.empty_strided(a.shape, a.stride(), dtype=a.dtype, device="cuda:0")

    with FakeTensorMode():
        arguments = tree_map_only(torch.Tensor, on_card, arguments)
    torch.compiler.reset()
    try:
        with torch.no_grad():
            torch.compile(function, fullgraph=True, dynamic=False)(*arguments)
    except _Generated as generated:
        return _parsed(*generated.args)
    raise RuntimeError("Inductor generated no program")


def _parsed(source):
    tree = ast.parse(source)
    kernels = {
        call.args[0].value: call.args[1].value
        for call in _calls(tree)
        if ast.unparse(call.func) == "async_compile.triton"
    }
    (entry,) = (n for n in ast.walk(tree) if isinstance(n, ast.FunctionDef) and n.name == "call")
    return Lowered(kernels, [ast.unparse(call.func) for call in _calls(entry)], source)


def _calls(tree):
    return (node for node in ast.walk(tree) if isinstance(node, ast.Call))


def compile_kernel(name, source):
    """Compile a cubin for each block size that Inductor would try; returns Triton's IR of each."""
    tuner = getattr(PyCodeCache.load(source), name)
    forms = [tuner._precompile_config(blocks).kernel.asm for blocks in tuner.configs]
    for form in forms:
        if not (form["cubin"] and f".target sm_{CARD.major}{CARD.minor}" in form["ptx"]):
            raise RuntimeError(f"{name} has no cubin for {CARD.name}")
    return [form["ttir"] for form in forms]
