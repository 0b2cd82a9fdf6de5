"""Choose the device and the precision, and ask how much memory there is."""

import ctypes
import importlib.util
import os
import platform

import torch

from twinkle_mcore.runtime import launcher
from twinkle_mcore.runtime.checks import one_of

PRECISIONS = {"no": torch.float32, "bf16": torch.bfloat16, "fp16": torch.float16, "fp8": torch.bfloat16}
_M_TRIM_THRESHOLD, _M_MMAP_THRESHOLD = -1, -3


def _is_present(device_type: str) -> bool:
    if device_type == "npu":
        if importlib.util.find_spec("torch_npu") is None:
            return False
        importlib.import_module("torch_npu")
    return bool(torch.get_device_module(device_type).is_available())


def best_device_type() -> str:
    return next(name for name in ("cuda", "npu", "cpu") if _is_present(name))


def select_device(device_type: str | None) -> torch.device:
    """Make this rank's device current and return it."""
    device_type = device_type or best_device_type()
    if not _is_present(device_type):
        needs = "an Ascend NPU and the torch_npu package" if device_type == "npu" else "a GPU that PyTorch can use"
        raise ValueError(f"device_type={device_type!r} needs {needs}, and this machine has none.")
    if device_type == "cpu":
        return torch.device("cpu")
    module = torch.get_device_module(device_type)
    # With one device bound to each task, as Slurm can do, every rank sees its own as number 0.
    index = 0 if module.device_count() == 1 else launcher.local_rank()
    if index >= module.device_count():
        raise ValueError(f"Local rank {index} has no device: this node has {module.device_count()} of {device_type}.")
    module.set_device(index)
    return torch.device(device_type, index)


def compute_dtype(mixed_precision: str, device: torch.device) -> torch.dtype:
    one_of("mixed_precision", mixed_precision, ("auto", *PRECISIONS))
    if mixed_precision != "auto":
        return PRECISIONS[mixed_precision]
    if device.type == "cpu":
        capabilities = torch.cpu.get_capabilities()
        return torch.bfloat16 if capabilities.get("avx512_bf16") or capabilities.get("amx_bf16") else torch.float32
    if device.type == "cuda":
        return torch.bfloat16 if torch.cuda.is_bf16_supported(including_emulation=False) else torch.float16
    return torch.bfloat16 if torch.get_device_module(device).is_bf16_supported() else torch.float16


def total_memory(device: torch.device) -> int:
    """Bytes of memory on the device. Unlike free memory it is steady, so plans made from it are repeatable."""
    if device.type == "cpu":
        return os.sysconf("SC_PHYS_PAGES") * os.sysconf("SC_PAGE_SIZE")
    return int(torch.get_device_module(device).get_device_properties(device).total_memory)


def keep_freed_host_memory() -> None:
    """Stop glibc from returning activations to the kernel after each step, only to fault them in again."""
    if platform.libc_ver()[0] == "glibc":
        libc = ctypes.CDLL(None)
        libc.mallopt(_M_MMAP_THRESHOLD, 32 << 20)
        libc.mallopt(_M_TRIM_THRESHOLD, 2**31 - 1)
