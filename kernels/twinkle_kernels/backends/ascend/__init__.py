"""The fused ops that torch_npu registers under `torch.ops.npu`. What they cannot take goes to the reference."""

import torch

PRIORITY = 5
CHECK_FIRST = True


def unavailable(device: torch.device, dtype: torch.dtype) -> str | None:
    # Such a device exists only once torch_npu has been imported.
    return None if device.type == "npu" else "needs an Ascend NPU"
