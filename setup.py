"""The native kernels. They use neither torch nor Python's API, and are loaded by ctypes."""

import copy
import platform
from pathlib import Path

from setuptools import Extension, setup
from setuptools.command.build_ext import build_ext

FOLDER = Path("manopt/_kernels")
FLAGS = ["-std=c++17", "-O3", "-g0", "-fno-math-errno", "-fno-wrapv", "-fvisibility=hidden"]
AVX2 = ["-mavx2", "-mfma"]
AVX512 = [*AVX2, "-mavx512f", "-mavx512dq", "-mavx512vl", "-mavx512bw"]
BUILDS = {"baseline": []}
if platform.machine().lower() in ("x86_64", "amd64"):
    BUILDS |= {"avx2": AVX2, "avx512": AVX512}


class Build(build_ext):
    """Builds side by side. One source makes them all, so each gets its own object file."""

    def finalize_options(self):
        super().finalize_options()
        self.parallel = len(BUILDS)

    def build_extension(self, extension):
        own = copy.copy(self)
        own.build_temp = str(Path(self.build_temp, extension.name))
        build_ext.build_extension(own, extension)


setup(
    cmdclass={"build_ext": Build},
    options={"bdist_wheel": {"py_limited_api": "cp311"}},
    ext_modules=[
        Extension(
            f"manopt._kernels._{name}",
            [(FOLDER / "kernels.cpp").as_posix()],
            depends=[path.as_posix() for path in FOLDER.glob("*.h")],
            extra_compile_args=FLAGS + flags,
            extra_link_args=["-pthread", "-ldl"],
            py_limited_api=True,
            optional=True,  # Without a compiler the plain path serves.
        )
        for name, flags in BUILDS.items()
    ],
)
