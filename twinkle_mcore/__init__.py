"""Train Hugging Face models on Megatron-core. Importing this package does not import torch."""

from typing import Any

from twinkle_mcore.runtime.launcher import is_master
from twinkle_mcore.runtime.log import get_logger
from twinkle_mcore.runtime.mesh import DeviceMesh
from twinkle_mcore.runtime.session import DeviceGroup, get_device_placement, initialize

__all__ = ["DeviceGroup", "DeviceMesh", "get_device_placement", "get_logger", "initialize", "is_master"]


def __getattr__(name: str) -> Any:
    if name != "register_family":
        raise AttributeError(f"module {__name__!r} has no attribute {name!r}")
    from twinkle_mcore.bridge.families import register_family  # It loads torch and Megatron.

    return register_family
