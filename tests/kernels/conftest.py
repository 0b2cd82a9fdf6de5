"""Runs a test on every device, back end, instruction set and dtype that this machine has. `-k gpu` picks the GPU's."""

import contextlib
from collections.abc import Iterator
from pathlib import Path

import pytest
import torch

from tests.kernels.interpreter import interpret_triton_without_a_gpu
from twinkle_kernels import use_backend
from twinkle_kernels.backends.cpu.native import INSTRUCTION_SETS, use_instruction_set
from twinkle_kernels.dispatch import REFERENCE, available_backends, has_op

interpret_triton_without_a_gpu()

DEVICES = [torch.device("cpu"), *([torch.device("cuda", 0)] if torch.cuda.is_available() else [])]


def _variants(*dtypes: torch.dtype) -> list:
    return [
        pytest.param(
            (device, backend, isa, dtype),
            id=f"{'' if device.type == 'cpu' else 'gpu-'}{isa or backend}-{str(dtype).removeprefix('torch.')}",
        )
        for device in DEVICES
        for dtype in dtypes
        for backend in available_backends(device, dtype)
        for isa in (INSTRUCTION_SETS if backend == "cpu" else [None])
    ]


def _repeats_another(item: pytest.Item) -> bool:
    """A back end that lacks the op would test the reference again, and threads matter only to code for the CPU."""
    params = item.callspec.params if hasattr(item, "callspec") else {}
    variant = params.get("dtype") or params.get("fp32")
    if item.path.parent != Path(__file__).parent or not isinstance(variant, tuple):
        return False
    (device, backend, *_), op = variant, item.path.stem.removeprefix("test_")
    if backend == "triton_hopper" and device.type == "cpu" and variant[3] != torch.float32:
        return True  # The interpreter multiplies every dtype in fp32.
    if has_op(REFERENCE, op) and not has_op(backend, op):
        return True
    return params.get("threads", 1) > 1 and (device.type != "cpu" or backend.startswith("triton"))


def pytest_collection_modifyitems(items: list[pytest.Item]) -> None:
    items[:] = [item for item in items if not _repeats_another(item)]


def _activate(request: pytest.FixtureRequest) -> Iterator[torch.dtype]:
    device, backend, isa, dtype = request.param
    with (
        contextlib.nullcontext() if device.type == "cpu" else device,
        use_backend(backend),
        use_instruction_set(isa) if isa else contextlib.nullcontext(),
    ):
        yield dtype


@pytest.fixture(params=_variants(torch.float32, torch.bfloat16, torch.float16))
def dtype(request: pytest.FixtureRequest) -> Iterator[torch.dtype]:
    """A dtype, with one of the back ends that support it forced on and its device as the default."""
    yield from _activate(request)


@pytest.fixture(params=_variants(torch.float32))
def fp32(request: pytest.FixtureRequest) -> Iterator[torch.dtype]:
    yield from _activate(request)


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
