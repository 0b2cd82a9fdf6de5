"""`twinkle-mcore train`: the checks that need neither torch nor the model, and so fail at once."""

import hashlib
import time
from pathlib import Path
from typing import Any

from twinkle_mcore.cli.job import start_job
from twinkle_mcore.cli.run_folder import RunFolder
from twinkle_mcore.cli.settings import TrainSettings
from twinkle_mcore.runtime.hub import hub_name, locate


def run_training(settings: TrainSettings) -> None:
    started = time.monotonic()
    settings.check()
    run, identity = RunFolder(settings.output), _identity(settings)
    run.check_usable(resume=settings.resume, overwrite=settings.overwrite)
    if settings.overwrite and run.holds(Path(identity["model"])):
        raise ValueError(f"--model is inside {run.path}, which --overwrite would clear. Choose another --output.")
    finished = run.finished_steps(identity) if settings.resume else 0
    start_job(settings.model, settings.parallel, settings.seed)

    from twinkle_mcore.cli.train_loop import train

    train(settings, run, identity, finished, started + settings.time_limit())


def _identity(settings: TrainSettings) -> dict[str, Any]:
    """What must not change when a run resumes. The mesh, the precision and the length may."""
    source, data = locate(settings.data)
    if source == "local" and not Path(data).exists():
        raise FileNotFoundError(f"The data file {settings.data} does not exist.")
    if source == "local" and Path(data).is_file():
        with open(data, "rb") as file:
            data = "with SHA-256 " + hashlib.file_digest(file, "sha256").hexdigest()[:16]
    same = {name: getattr(settings, name) for name in ("full", "batch_size", "seed", "lora_dropout")}
    return {
        "model": hub_name(settings.model),
        "data": data,
        **same,
        "lr": settings.learning_rate,
        "lora_rank": settings.rank,
    }
