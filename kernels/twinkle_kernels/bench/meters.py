"""The time and the memory that one call takes."""

import ctypes
import gc
import re
import statistics
import time
from collections.abc import Callable
from pathlib import Path

import torch

_FEWEST_REPEATS, _MOST_REPEATS = 3, 200
_LARGER_THAN_CACHE = 256 * 2**20


def median_seconds(call: Callable[[], object], device: torch.device, seconds: float) -> float:
    """Repeats a call that is already warm for about `seconds`."""
    timer = _host_times if device.type == "cpu" else _device_times
    times = timer(call, device, _FEWEST_REPEATS)
    more = min(_MOST_REPEATS, int(seconds / min(times))) - _FEWEST_REPEATS
    return statistics.median(times + timer(call, device, more))


def _host_times(call: Callable[[], object], _: torch.device, repeats: int) -> list[float]:
    times = []
    for _repeat in range(repeats):
        start = time.perf_counter()
        call()
        times.append(time.perf_counter() - start)
    return times


def _device_times(call: Callable[[], object], device: torch.device, repeats: int) -> list[float]:
    module = torch.get_device_module(device)
    filler = torch.empty(_LARGER_THAN_CACHE, dtype=torch.uint8, device=device)
    events = [(module.Event(enable_timing=True), module.Event(enable_timing=True)) for _ in range(repeats)]
    for start, end in events:
        filler.zero_()  # Evicts the inputs from the cache.
        start.record()
        call()
        end.record()
    module.synchronize()
    return [start.elapsed_time(end) / 1000 for start, end in events]


def extra_bytes(call: Callable[[], object], device: torch.device) -> int | None:
    """How far memory rises during the call, results included; None where the system does not tell."""
    gc.collect()
    if device.type == "cpu":
        return _extra_resident_bytes(call)
    module = torch.get_device_module(device)
    module.reset_peak_memory_stats()
    before = module.memory_allocated()
    call()
    return module.max_memory_allocated() - before


def _extra_resident_bytes(call: Callable[[], object]) -> int | None:
    """Resident memory counts the scratch space of C++ and of the matmul library, which torch's allocator misses."""
    try:
        before, _ = resident_bytes()
    except (AttributeError, OSError):
        return None
    call()
    return max(0, resident_bytes()[1] - before)


def resident_bytes() -> tuple[int, int]:
    """This process's resident size now, and at its peak since the last call. It needs Linux and glibc."""
    peak = _status_bytes("VmHWM")
    gc.collect()
    ctypes.CDLL(None).malloc_trim(0)  # Or later work would reuse freed pages unseen.
    Path("/proc/self/clear_refs").write_text("5")  # Resets the high-water mark.
    return _status_bytes("VmRSS"), peak


def _status_bytes(name: str) -> int:
    return 1024 * int(re.findall(rf"{name}:\s*(\d+)", Path("/proc/self/status").read_text())[0])
