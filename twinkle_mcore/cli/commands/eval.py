from dataclasses import dataclass, field
from typing import Annotated

from cyclopts import Parameter

from twinkle_mcore.cli.app import app
from twinkle_mcore.cli.data_source import DataSettings
from twinkle_mcore.cli.settings import MeshSettings, Precision
from twinkle_mcore.cli.train_settings import SEVERAL


@Parameter(name="*")
@dataclass(frozen=True, kw_only=True)
class EvalSettings:
    model: str
    """A run's folder, a checkpoint, a PEFT adapter or a model: a local folder or a hub id."""
    data: Annotated[tuple[str, ...], SEVERAL]
    """Files, folders or hub ids."""
    base: str | None = None
    """An adapter's base model, if not the one that it names."""
    hold_out: float | None = None
    """Score only the rows that `train` held out with this value and --seed."""
    seed: int = 42
    """For --hold-out."""
    precision: Precision = "auto"
    """What the model computes in; `no` is fp32."""
    reading: DataSettings = field(default_factory=DataSettings)
    parallel: MeshSettings = field(default_factory=MeshSettings)


@app.command(name="eval")
def evaluate(settings: EvalSettings) -> None:
    """Score a model or an adapter on chats, and print the loss, perplexity and token accuracy as JSON."""
    from twinkle_mcore.cli.evaluation import run_evaluation

    run_evaluation(settings)
