"""`twinkle-mcore doctor`."""

import torch

from twinkle_kernels import check_op, explain
from twinkle_kernels.bench.machine import hardware, versions
from twinkle_kernels.samples import SAMPLES
from twinkle_kernels.self_check import TOLERANCE
from twinkle_mcore.cli.tool_settings import DeviceSettings
from twinkle_mcore.runtime.device import compute_dtype, select_device, total_memory
from twinkle_mcore.runtime.megatron_shim import import_megatron

_REQUIRED = ("torch", "megatron-core", "transformers", "peft")
_OPTIONAL = ("triton", "flash-attn", "transformer-engine", "apex", "flash-linear-attention", "torch-npu")


def run_doctor(settings: DeviceSettings) -> None:
    device = select_device(settings.device)
    dtype = compute_dtype(settings.mixed_precision, device)
    found = versions(_REQUIRED + _OPTIONAL)
    print(f"Device: {_describe(device)}, in {dtype}")
    print("Installed:", ", ".join(f"{name} {version}" for name, version in found.items()))
    print(
        "Not installed:", ", ".join(name for name in _REQUIRED + _OPTIONAL if name not in found) or "none", end="\n\n"
    )
    failed = [op for op in SAMPLES if not _check_op(op, device, dtype)]
    if not _check_megatron():
        failed.append("megatron-core")
    if failed:
        raise ValueError(f"These failed: {', '.join(failed)}.")
    print("All checks passed.")


def _describe(device: torch.device) -> str:
    facts = [str(device), hardware(device), f"{total_memory(device) / 2**30:.0f} GiB"]
    if device.type == "cuda":
        facts += ["sm_{}{}".format(*torch.cuda.get_device_capability(device)), f"CUDA {torch.version.cuda}"]
    return ", ".join(facts)


def _check_op(op: str, device: torch.device, dtype: torch.dtype) -> bool:
    verdicts = explain(op, device, dtype)
    chosen = next(verdict for verdict in verdicts if verdict.chosen)
    try:
        error = check_op(op, chosen.backend, device, dtype)
        passed, detail = error <= TOLERANCE[dtype], f"error {error:.1e} (limit {TOLERANCE[dtype]:.0e})"
    except Exception as failure:
        passed, detail = False, _one_line(failure)
    _say(passed, f"{op}: {chosen.backend} ({chosen.reason}), {detail}")
    for verdict in verdicts:
        if not verdict.chosen:
            print(f"{'':9}not {verdict.backend}: {verdict.reason}")
    return passed


def _check_megatron() -> bool:
    """It imports whichever accelerators are installed, so a broken build of one shows here."""
    try:
        import_megatron()
    except Exception as failure:
        _say(False, f"importing megatron-core: {_one_line(failure)}")
        return False
    _say(True, "importing megatron-core")
    return True


def _one_line(failure: Exception) -> str:
    return f"{type(failure).__name__}: {' '.join(str(failure).split())}"


def _say(passed: bool, line: str) -> None:
    print(f"{'ok' if passed else 'FAILED':6} {line}", flush=True)
