"""Builds csrc/. The extensions do not link libtorch, so one build works with any torch."""

from pybind11.setup_helpers import Pybind11Extension
from setuptools import setup

setup(ext_modules=[Pybind11Extension("twinkle_kernels._binning", ["csrc/binning.cpp"], cxx_std=17)])
