"""How much of the devices' arithmetic and memory a run uses."""

import functools
import re
import resource
import sys
import time

import torch

from twinkle_mcore.runtime.groups import host_world
from twinkle_mcore.runtime.messages import gather_values
from twinkle_mcore.runtime.watchdog import watched

# NVIDIA's figures for dense 16-bit matmuls. The first entry whose words are all in the device's name counts.
_TERAFLOPS = {
    "H100 PCIe": 756,
    "H100 NVL": 835,
    "H200 NVL": 835,
    "H100": 989,
    "H200": 989,
    "B200": 2250,
    "A100": 312,
    "L40S": 362,
    "L4": 121,
    "A10": 125,
    "T4": 65,
}
_TIMED_MATMULS = 8


def published_flops(device_name: str) -> float | None:
    words = set(re.split(r"[ -]", device_name))
    rates = (rate for name, rate in _TERAFLOPS.items() if set(name.split()) <= words and "MIG" not in words)
    return next((rate * 1e12 for rate in rates), None)


@functools.cache
def peak_flops(device: torch.device, dtype: torch.dtype) -> float:
    """The published rate, or else the best of a few square matmuls."""
    if device.type == "cuda" and dtype.itemsize == 2 and (rate := published_flops(torch.cuda.get_device_name(device))):
        return rate
    module, side = torch.get_device_module(device), 512 if device.type == "cpu" else 4096
    matrix = torch.ones(side, side, dtype=dtype, device=device)

    def seconds() -> float:
        module.synchronize()
        started = time.perf_counter()
        matrix @ matrix
        module.synchronize()
        return time.perf_counter() - started

    return 2 * side**3 / min(seconds() for _ in range(_TIMED_MATMULS))


def peak_bytes(device: torch.device) -> int:
    """Of torch's tensors on an accelerator, and of the whole process on a CPU."""
    if device.type != "cpu":
        return int(torch.get_device_module(device).max_memory_allocated(device))
    return resource.getrusage(resource.RUSAGE_SELF).ru_maxrss * (1 if sys.platform == "darwin" else 1024)


class HardwareUse:
    def __init__(self, device: torch.device, dtype: torch.dtype) -> None:
        self._device, self._peak_flops = device, peak_flops(device, dtype)

    @watched()
    def read(self, flops_per_second: float) -> dict[str, float]:
        """Collective. The rate is that of all ranks together."""
        rates, sizes = zip(*gather_values((self._peak_flops, peak_bytes(self._device)), host_world()), strict=True)
        return {"mfu": flops_per_second / sum(rates), "peak_memory_gib": max(sizes) / 2**30}
