"""`twinkle-mcore verify`."""

import shutil
import tempfile
from pathlib import Path

from twinkle_mcore.cli.job import start_job
from twinkle_mcore.cli.settings import VerifySettings
from twinkle_mcore.runtime.launcher import is_master
from twinkle_mcore.runtime.session import default_mesh


def run_verification(settings: VerifySettings) -> None:
    architecture = start_job(settings.model, settings.parallel)

    import torch
    from transformers.utils import logging

    from twinkle_mcore.runtime.device import compute_dtype, select_device
    from twinkle_mcore.runtime.groups import host_world, join_job, on_first_rank
    from twinkle_mcore.runtime.messages import gather_values
    from twinkle_mcore.verify.checks import run_checks
    from twinkle_mcore.verify.fixtures import shrunken

    logging.disable_progress_bar()
    torch.set_float32_matmul_precision("highest")  # some containers turn TF32 on
    mesh = default_mesh()
    device = select_device(mesh.device_type)
    join_job(device)
    config = shrunken(architecture.config, architecture.head_dim, mesh)
    low_precision = "fp16" if compute_dtype("auto", device) == torch.float16 else "bf16"
    folder = on_first_rank(lambda: Path(tempfile.mkdtemp(prefix="twinkle-verify-", dir=settings.workdir)).resolve())
    _say(
        f"{settings.model} ({config.model_type}), shrunk to {config.num_hidden_layers} layers, on {device.type}: {mesh}"
    )
    failures = 0
    try:
        for mode, check in run_checks(config, folder, low_precision, **settings.parallel.model_options()):
            failures += not check.passed
            verdict = "ok" if check.passed else "FAILED"
            _say(f"{verdict:6} {mode}: {check.name}: {check.error:.1e} (limit {check.limit:.1e})")
            for name, error in check.worst:
                _say(f"{'':9}{error:.1e}  {name}")
    finally:
        if is_master():
            shutil.rmtree(folder, ignore_errors=True)
    gather_values(None, host_world())  # the first rank has printed everything before any other exits
    if failures:
        raise ValueError(f"{failures} checks failed.")
    _say("All checks passed.")


def _say(line: str) -> None:
    if is_master():
        print(line, flush=True)
