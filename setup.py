"""Builds csrc/. The extensions do not link libtorch, so one build works with any torch."""

import sys
from glob import glob

from pybind11.setup_helpers import ParallelCompile, Pybind11Extension
from setuptools import setup

# Apple's compiler ships without OpenMP, so there the kernels run on one thread.
OPENMP = ["-Wno-unknown-pragmas"] if sys.platform == "darwin" else ["-fopenmp"]

ParallelCompile("MAX_JOBS").install()
setup(
    ext_modules=[
        # Apart from the kernels, so that planning a batch does not load an OpenMP runtime ahead of torch's.
        Pybind11Extension("twinkle_kernels._binning", ["csrc/binning.cpp"], cxx_std=17),
        Pybind11Extension(
            "twinkle_kernels._cpu",
            sorted(glob("csrc/cpu/*.cpp")),
            depends=sorted(glob("csrc/cpu/**/*.h", recursive=True)),
            cxx_std=17,
            # No -ffast-math: NaN and infinity must propagate.
            extra_compile_args=["-O3", "-ffp-contract=fast", "-fno-math-errno", *OPENMP],
            extra_link_args=OPENMP,
        ),
    ]
)
