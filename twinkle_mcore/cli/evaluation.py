"""`twinkle-mcore eval`."""

import json
from pathlib import Path
from typing import TYPE_CHECKING

from twinkle_mcore.cli.data_source import load_encoded, load_encoded_split
from twinkle_mcore.cli.job import start_job
from twinkle_mcore.cli.train_settings import HeldOutSettings
from twinkle_mcore.runtime.files import read_json
from twinkle_mcore.runtime.hub import resolve_model
from twinkle_mcore.runtime.launcher import is_master
from twinkle_mcore.trainer.run_folder import RunFolder, finite_or_none

if TYPE_CHECKING:
    from twinkle_mcore.cli.commands.eval import EvalSettings


def run_evaluation(settings: "EvalSettings") -> None:
    settings.reading.check()
    HeldOutSettings(hold_out=settings.hold_out).check()
    folder = resolve_model(settings.model, weights=False)
    base = _base_of(folder, settings)
    start_job(base or settings.model, settings.parallel, settings.seed)

    from twinkle_mcore.model import MegatronModel
    from twinkle_mcore.trainer.supervised import Supervised

    # An adapter's own tokenizer has the chat template that it was trained with.
    tokenizer = settings.model if base is None or (folder / "tokenizer.json").is_file() else base
    data = settings.data, settings.reading, tokenizer
    if settings.hold_out is None:
        rows = load_encoded(*data, seed=settings.seed)
    else:
        _, rows = load_encoded_split(*data, held_out=settings.hold_out, seed=settings.seed)
    options = settings.parallel.model_options()
    model = MegatronModel(base or settings.model, mixed_precision=settings.precision, requires_grad=False, **options)
    if base is not None:
        model.add_adapter_to_model("default", settings.model)
    scores = Supervised(model, rows).evaluate()
    if is_master():
        print(json.dumps(finite_or_none({**scores, "samples": len(rows)})), flush=True)


def _base_of(folder: Path, settings: "EvalSettings") -> str | None:
    """None if the folder holds a whole model."""
    config = folder / "adapter_config.json"
    if config.is_file():
        if base := settings.base or read_json(config).get("base_model_name_or_path"):
            return str(base)
        raise ValueError(f"{config} names no base model: give it with --base.")
    run = RunFolder(folder)
    if not (folder / "config.json").is_file() and (steps := run.saved_steps()):
        raise ValueError(f"The run in {folder} has not finished. Give a checkpoint, as {run.checkpoint(steps[-1])}.")
    if settings.base is not None:
        raise ValueError(f"--base is for adapters, and {settings.model} is not one.")
    return None
