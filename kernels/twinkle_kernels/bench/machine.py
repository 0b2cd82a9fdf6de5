"""Describes the hardware and software behind a result."""

import platform
from collections.abc import Iterable
from importlib import metadata
from pathlib import Path

import torch


def hardware(device: torch.device) -> str:
    if device.type != "cpu":
        return torch.get_device_module(device).get_device_name(device)
    cpuinfo = Path("/proc/cpuinfo")
    lines = cpuinfo.read_text().splitlines() if cpuinfo.exists() else []
    names = (line.partition(":")[2].strip() for line in lines if line.startswith("model name"))
    return f"{next(names, platform.machine())}, {torch.get_num_threads()} threads"


def versions(packages: Iterable[str]) -> dict[str, str]:
    """Python's, and those of the packages that are installed."""
    installed = {package: next(iter(metadata.distributions(name=package)), None) for package in packages}
    return {"python": platform.python_version()} | {name: found.version for name, found in installed.items() if found}
