"""Send a run's metrics to TensorBoard or Weights & Biases, each step once however often the run resumes."""

import importlib.util
import json
import os
import sys
import uuid
from collections.abc import Callable, Iterable, Mapping, Sequence
from typing import Any, Protocol

from twinkle_mcore.runtime.checks import one_of
from twinkle_mcore.runtime.files import read_json, replace_text
from twinkle_mcore.trainer.run_folder import FORMAT_VERSION, Row, RunFolder


class Reporter(Protocol):
    """After opening, it is given every row of the run, from the first."""

    def log(self, row: Row) -> None: ...

    def close(self, failed: bool) -> None: ...


def _scalars(row: Row) -> dict[str, float]:
    values = {name: value for name, value in row.items() if name not in ("step", "time") and value is not None}
    return {
        name.replace("eval_", "eval/", 1) if name.startswith("eval_") else f"train/{name}": float(value)
        for name, value in values.items()
    }


class _TensorBoard:
    """Written afresh on each start, which drops the steps that a resumed run does again."""

    def __init__(self, run: RunFolder, _settings: Mapping[str, Any]) -> None:
        from torch.utils.tensorboard import SummaryWriter

        folder = run.reports / "tensorboard"
        for earlier in folder.glob("events.out.tfevents.*"):
            earlier.unlink()
        self._writer = SummaryWriter(str(folder), max_queue=1000, flush_secs=10)

    def log(self, row: Row) -> None:
        for name, value in _scalars(row).items():
            self._writer.add_scalar(name, value, row["step"], row.get("time"))

    def close(self, failed: bool) -> None:
        self._writer.close()


class _OwnWandbRun:
    """One wandb run for the life of the folder. wandb cannot take rows back, so those that it has are not sent."""

    def __init__(self, run: RunFolder, settings: Mapping[str, Any]) -> None:
        import wandb

        folder = run.reports / "wandb"
        folder.mkdir(parents=True, exist_ok=True)
        self._state = folder / "sent.json"
        state = read_json(self._state) if self._state.exists() else {}
        self._id, self._sent = state.get("id") or os.environ.get("WANDB_RUN_ID") or uuid.uuid4().hex, 0
        try:
            self._run = wandb.init(
                id=self._id,
                resume="allow",
                dir=run.reports,
                project=os.environ.get("WANDB_PROJECT", "twinkle-mcore"),
                name=os.environ.get("WANDB_NAME", run.path.resolve().name),
                config=dict(settings),
                allow_val_change=True,
            )
        except wandb.Error as error:
            raise ValueError(f"wandb did not start: {error} Run `wandb login`, or set WANDB_MODE=offline.") from None
        # Online, the server knows what reached it before a kill.
        self._note_sent(state.get("step", 0) if self._run.offline else max(self._run.step - 1, 0))

    def _note_sent(self, step: int) -> None:
        self._sent = step
        replace_text(self._state, json.dumps({"format_version": FORMAT_VERSION, "id": self._id, "step": step}))

    def log(self, row: Row) -> None:
        if row["step"] > self._sent:
            self._run.log(_scalars(row), step=row["step"], commit=True)
            self._note_sent(row["step"])

    def close(self, failed: bool) -> None:
        self._run.finish(exit_code=int(failed))


class _CallersWandbRun:
    """The caller may have logged steps of its own, so ours go in a column. It stays open."""

    def __init__(self, wandb_run: Any) -> None:
        self._run = wandb_run
        for group in ("train/*", "eval/*"):
            wandb_run.define_metric(group, step_metric="train/step")

    def log(self, row: Row) -> None:
        self._run.log(_scalars(row) | {"train/step": row["step"]})

    def close(self, failed: bool) -> None:
        pass


def started_wandb_run() -> Any:
    """The run that this program has started, if any. Asking does not import wandb."""
    return getattr(sys.modules.get("wandb"), "run", None)


def _wandb(run: RunFolder, settings: Mapping[str, Any]) -> Reporter:
    started = started_wandb_run()
    return _OwnWandbRun(run, settings) if started is None else _CallersWandbRun(started)


_OPENERS: dict[str, Callable[[RunFolder, Mapping[str, Any]], Reporter]] = {"tensorboard": _TensorBoard, "wandb": _wandb}


def check_reporters(option: str, names: Iterable[str]) -> None:
    """Fails before the model loads if one is unknown or not installed."""
    for name in names:
        one_of(option, name, tuple(_OPENERS))
        if sys.modules.get(name) is None and importlib.util.find_spec(name) is None:
            raise ImportError(f"{option} {name} needs its extra: pip install 'twinkle-mcore[{name}]'.")


def open_reporters(names: Sequence[str], run: RunFolder, settings: Mapping[str, Any]) -> list[Reporter]:
    return [_OPENERS[name](run, settings) for name in dict.fromkeys(names)]
