"""Compile a step on each family of manifolds for sm_90, read the kernels, and count the launches.

It needs Triton but no GPU: `make triton`. The exit status is 1 if a step does not compile, or if
a kernel would let a NaN pass for a finite number or the reverse.
"""

import argparse
import math
import re
import sys
import traceback
from collections import Counter
from pathlib import Path

import torch
import triton
from torch.utils._pytree import tree_map

import manopt
from manopt import Adam, Momentum

from . import fake_cuda

#: A stepper, and the shape of its batch of points.
STEPS = [
    (Adam(manopt.Euclidean(512, 512)), ()),
    (Adam(manopt.Sphere(64)), (4096,)),
    (Adam(manopt.Oblique(64, 32)), ()),
    (Adam(manopt.Stiefel(256, 32)), ()),
    (Momentum(manopt.Stiefel(256, 32)), ()),
    (Adam(manopt.Grassmann(256, 32)), ()),
    (Adam(manopt.SpecialOrthogonal(3)), (4096,)),
    (Adam(manopt.SpecialEuclidean(3)), (4096,)),
    (Adam(manopt.SPD(16)), (64,)),
    (Adam(manopt.SPD(16, metric="log-euclidean")), (64,)),
    (Adam(manopt.Positive(64)), (4096,)),
    (Adam(manopt.PoincareBall(16)), (4096,)),
    (Adam(manopt.Lorentz(16)), (4096,)),
    (Adam(manopt.Simplex(16)), (4096,)),
    (Adam(manopt.DoublyStochastic(16)), ()),
    (Adam(manopt.FixedRank(128, 64, 8)), ()),
    (Adam(manopt.PSDFixedRank(128, 8)), ()),
    (Adam(manopt.Product((manopt.Sphere(64), manopt.Euclidean(64)))), ()),
]
HEADER = (
    "| Manifold | Batch | Stepper | Triton kernels | Triton launches | Library calls "
    "| Of these, wait for the host |\n| --- | ---: | --- | ---: | ---: | --- | --- |"
)
# No card is there to ask: a call waits if torch's manual says so, or if it reads a value.
WAITS = {
    **dict.fromkeys(["mm", "addmm", "bmm", "baddbmm", "linalg_qr"], False),
    **dict.fromkeys(["linalg_cholesky_ex", "linalg_inv_ex", "linalg_solve_ex"], False),
    **dict.fromkeys(["linalg_solve_triangular", "linalg_slogdet"], False),
    **dict.fromkeys(["linalg_eigh", "linalg_svd", "linalg_check_errors", "item"], True),
}
# What the program does besides, none of which starts work on the card.
BOOKKEEPING = re.compile(
    r"assert_\w+|empty_strided_cuda|reinterpret_tensor|get_raw_stream|copy_if_misaligned"
    r"|args\.clear|torch\.cuda\.(_DeviceGuard|set_device)"
)
SELF_DIFFERENCE = "subtracts a value from itself, which need not be 0 once fused with a product"
DROPS_NAN = "takes a maximum or minimum that drops NaN"


def faults_of_ir(ir):
    """What is wrong in a kernel, from its IR: there, equal expressions have one name."""
    if re.search(r"arith\.subf (%\S+), \1 ", ir):
        yield SELF_DIFFERENCE
    reductions = re.findall(r'"tt\.reduce".*?tt\.reduce\.return', ir, re.DOTALL)
    # Only a comparison of a value with itself can tell NaN from a number that loses.
    blind = any(
        re.search(r"arith\.cmpf [ou][gl][te],", body)
        and not re.search(r"arith\.cmpf un[eo], (%\S+), \1 ", body)
        for body in reductions
    )
    if blind or re.search(r"arith\.(max|min)numf|__nv_f(max|min)", ir):
        yield DROPS_NAN


def faults_of_kernels(kernels):
    for name, source in kernels.items():
        found = {f for ir in fake_cuda.compile_kernel(name, source) for f in faults_of_ir(ir)}
        # This Inductor's guarded form of `a - a`. Other releases that we support may not guard it.
        if re.search(r"isinf\((\w+)\).*, \1 \* 0\.0, 0\.0\)", source):
            found.add(SELF_DIFFERENCE)
        yield from (f"{name} {fault}" for fault in sorted(found))


def check_the_checks():
    """Exit unless a sound test of finiteness passes, and each unsound one is caught."""
    a = torch.ones(512)

    def by_difference(a, b):
        product = a * b
        return (product - product).sum() == 0

    def by_two_products(a, b):
        return (a * b - b * a).sum() == 0

    ((name, sound),) = fake_cuda.lower(lambda a: a.abs().amax() < math.inf, a).kernels.items()
    # No function makes Inductor drop NaN today, so these are what another release might write.
    plain = "\n@triton.jit\ndef larger(a, b):\n    return tl.where(a > b, a, b)\n"
    by_comparison = re.sub(r"triton_helpers\.max2\((\w+), 1", r"tl.reduce(\1, 1, larger", sound)
    cases = [
        ("amax", {name: sound}, []),
        ("a - a", fake_cuda.lower(by_difference, a, a.clone()).kernels, [SELF_DIFFERENCE]),
        ("ab - ba", fake_cuda.lower(by_two_products, a, a.clone()).kernels, [SELF_DIFFERENCE]),
        ("tl.max", {name: sound.replace("triton_helpers.max2", "tl.max")}, [DROPS_NAN]),
        ("a > b", {name: by_comparison + plain}, [DROPS_NAN]),
    ]
    for label, kernels, expected in cases:
        found = [fault.partition(" ")[2] for fault in faults_of_kernels(kernels)]
        if found != expected:
            sys.exit(f"The check is broken: for `{label}` it found {found}, not {expected}")


def lowered_step(stepper, batch):
    x = stepper.manifold.random_point(*batch, dtype=torch.float32)
    grad = tree_map(torch.randn_like, x)
    x, state = stepper.step(0.01, x, grad)  # Only the first step has no state.
    return fake_cuda.lower(stepper.step, torch.tensor(0.01, dtype=torch.float64), x, grad, state)


def counted(program):
    """The number of Triton launches, and the other calls by name."""
    launches = {f"{name}.run" for name in program.kernels}
    work = [call for call in program.calls if not BOOKKEEPING.fullmatch(call)]
    others = [call.removesuffix(".default") for call in work if call not in launches]
    return len(work) - len(others), Counter(call.split(".")[-1].lstrip("_") for call in others)


def listed(calls):
    return ", ".join(f"{count} `{name}`" for name, count in sorted(calls.items())) or "none"


def examined(stepper, batch, keep):
    """The cells of a step's row, and its faults."""
    program = lowered_step(stepper, batch)
    if keep:
        name = re.sub(r"\W+", "_", f"{type(stepper).__name__} {stepper.manifold!r}").strip("_")
        keep.mkdir(parents=True, exist_ok=True)
        (keep / f"{name}.py").write_text(program.source)
    launches, calls = counted(program)
    faults = [f"WAITS does not say whether `{name}` waits" for name in calls if name not in WAITS]
    faults += faults_of_kernels(program.kernels) if launches else ["no Triton kernel is launched"]
    waiting = {name: count for name, count in calls.items() if WAITS.get(name)}
    return [len(program.kernels), launches, listed(calls), listed(waiting)], faults


def main():
    families = sorted({type(stepper.manifold).__name__ for stepper, _ in STEPS})
    parser = argparse.ArgumentParser(
        prog="python -m benchmarks.triton_kernels", description=__doc__
    )
    parser.add_argument("--only", nargs="+", choices=families, default=families, help="the rows")
    parser.add_argument("--keep", type=Path, help="a folder for the generated programs")
    args = parser.parse_args()
    steps = [step for step in STEPS if type(step[0].manifold).__name__ in args.only]
    failed = False
    with fake_cuda.pretended():
        check_the_checks()
        versions = f"torch {torch.__version__}, Triton {triton.__version__}"
        print(f"Compiled for the {fake_cuda.CARD.name} in float32; {versions}\n\n{HEADER}")
        for stepper, batch in steps:
            row = [f"`{stepper.manifold!r}`", math.prod(batch), type(stepper).__name__]
            try:
                cells, faults = examined(stepper, batch, args.keep)
            except Exception:  # The other rows may show what the failures have in common.
                cells, faults = ["failed", "", "", ""], [traceback.format_exc()]
            print("|", " | ".join(map(str, row + cells)), "|", flush=True)
            for fault in faults:
                failed = True
                print(f"{row[2]} on {row[0]}: {fault}", file=sys.stderr)
    return int(failed)


if __name__ == "__main__":
    sys.exit(main())
