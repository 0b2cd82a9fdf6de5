"""Builds csrc/. The extensions do not link libtorch, so one build works with any torch."""

import os
import re
import shutil
import subprocess
import sys
from glob import glob
from pathlib import Path

from pybind11.setup_helpers import ParallelCompile, Pybind11Extension, build_ext
from setuptools import Extension, setup
from setuptools.errors import CompileError

# Apple's compiler ships without OpenMP, so there the kernels run on one thread.
OPENMP = ["-Wno-unknown-pragmas"] if sys.platform == "darwin" else ["-fopenmp"]

# A binary also runs on the later cards of its major version, and the last one's PTX on any newer card.
DEFAULT_ARCHITECTURES = ("70", "75", "80", "90", "100", "120")
NAMED_ARCHITECTURES = {
    "Volta": "7.0",
    "Turing": "7.5",
    "Ampere": "8.0",
    "Ada": "8.9",
    "Hopper": "9.0",
    "Blackwell": "10.0",
}


def find_nvcc() -> str | None:
    if os.environ.get("TWINKLE_KERNELS_SKIP_CUDA", "0") not in ("", "0"):
        return None
    if home := os.environ.get("CUDA_HOME"):
        return shutil.which("nvcc", path=f"{home}/bin")
    return shutil.which("nvcc") or shutil.which("nvcc", path="/usr/local/cuda/bin")


def architecture_flags(nvcc: str) -> list[str]:
    known = subprocess.run([nvcc, "--list-gpu-arch"], capture_output=True, text=True, check=True).stdout.split()
    entries = os.environ.get("TORCH_CUDA_ARCH_LIST", "").replace(";", " ").split()
    wanted = {}  # architecture -> whether to keep its PTX
    for entry in entries:
        name = entry.removesuffix("+PTX")
        wanted[NAMED_ARCHITECTURES.get(name, name).replace(".", "")] = name != entry or name in NAMED_ARCHITECTURES
    usable = [name for name in wanted or DEFAULT_ARCHITECTURES if f"compute_{re.sub('[af]$', '', name)}" in known]
    if not usable:
        raise CompileError(f"this nvcc supports none of the architectures {entries or DEFAULT_ARCHITECTURES}")
    if left_out := [name for name in wanted if name not in usable]:
        print(f"warning: this nvcc cannot build for {', '.join(left_out)} of TORCH_CUDA_ARCH_LIST", file=sys.stderr)
    with_ptx = [name for name in usable if wanted.get(name, name == usable[-1])]
    targets = [(name, "sm") for name in usable] + [(name, "compute") for name in with_ptx]
    return [f"-gencode=arch=compute_{name},code={kind}_{name}" for name, kind in targets]


class BuildExtensions(build_ext):
    def build_extension(self, extension: Extension) -> None:
        if extension.name != CUDA.name:
            return super().build_extension(extension)
        target = Path(self.get_ext_fullpath(extension.name))
        target.parent.mkdir(parents=True, exist_ok=True)
        target.unlink(missing_ok=True)  # A failed build must not leave an older library to be installed.
        # The runtime is linked statically, so the library loads on a machine with no toolkit.
        flags = ["-std=c++17", "-O3", "-shared", "-Xcompiler=-fPIC", "-cudart=static"]
        threads = f"--threads={os.environ.get('MAX_JOBS') or 0}"
        try:
            subprocess.run(
                [NVCC, *flags, threads, *architecture_flags(NVCC), *extension.sources, "-o", target], check=True
            )
        except (OSError, subprocess.CalledProcessError) as error:
            raise CompileError(f"{error} The package works without its CUDA kernels.") from error


NVCC = find_nvcc()
# As it is optional, setuptools turns its CompileError into a warning.
CUDA = Extension("twinkle_kernels._cuda", ["csrc/cuda/library.cu"], optional=True)

ParallelCompile("MAX_JOBS").install()
setup(
    cmdclass={"build_ext": BuildExtensions},
    ext_modules=[
        # Apart from the kernels, so that planning a batch does not load an OpenMP runtime ahead of torch's.
        Pybind11Extension("twinkle_kernels._binning", ["csrc/binning.cpp"], cxx_std=17),
        Pybind11Extension("twinkle_kernels._prefixes", ["csrc/prefixes.cpp"], cxx_std=17),
        Pybind11Extension(
            "twinkle_kernels._cpu",
            sorted(glob("csrc/cpu/*.cpp")),
            depends=sorted(glob("csrc/cpu/**/*.h", recursive=True)),
            cxx_std=17,
            # No -ffast-math: NaN and infinity must propagate.
            extra_compile_args=["-O3", "-ffp-contract=fast", "-fno-math-errno", *OPENMP],
            extra_link_args=OPENMP,
        ),
        *([CUDA] if NVCC else []),
    ],
)
