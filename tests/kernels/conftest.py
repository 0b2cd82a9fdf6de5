"""Runs a test on every back end, instruction set and dtype that this machine has."""

import contextlib
from collections.abc import Iterator

import pytest
import torch

from twinkle_kernels import use_backend
from twinkle_kernels.backends.cpu.native import INSTRUCTION_SETS, use_instruction_set
from twinkle_kernels.dispatch import available_backends


def _variants(*dtypes: torch.dtype) -> list:
    return [
        pytest.param((backend, isa, dtype), id=f"{isa or backend}-{str(dtype).removeprefix('torch.')}")
        for dtype in dtypes
        for backend in available_backends(torch.device("cpu"), dtype)
        for isa in (INSTRUCTION_SETS if backend == "cpu" else [None])
    ]


def _activate(backend: str, isa: str | None, dtype: torch.dtype) -> Iterator[torch.dtype]:
    with use_backend(backend), use_instruction_set(isa) if isa else contextlib.nullcontext():
        yield dtype


@pytest.fixture(params=_variants(torch.float32, torch.bfloat16, torch.float16))
def dtype(request: pytest.FixtureRequest) -> Iterator[torch.dtype]:
    """A dtype, with one of the back ends that support it forced on."""
    yield from _activate(*request.param)


@pytest.fixture(params=_variants(torch.float32))
def fp32(request: pytest.FixtureRequest) -> Iterator[torch.dtype]:
    yield from _activate(*request.param)


@pytest.fixture(autouse=True)
def _seeded_on_one_thread() -> Iterator[None]:
    # Tiny tensors are far slower on several threads of a busy machine.
    previous = torch.get_num_threads()
    torch.set_num_threads(1)
    torch.manual_seed(0)
    yield
    torch.set_num_threads(previous)


@pytest.fixture(params=[1, 3], ids="{}-threads".format)
def threads(request: pytest.FixtureRequest, _seeded_on_one_thread: None) -> None:
    torch.set_num_threads(request.param)
