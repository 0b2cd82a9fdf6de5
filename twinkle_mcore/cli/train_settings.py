"""The flags of `train`."""

import math
import re
from dataclasses import asdict, dataclass, field, fields, is_dataclass
from pathlib import Path
from typing import Annotated, Any, Literal

from cyclopts import Parameter

from twinkle_mcore.cli.data_source import DataSettings, DataSource
from twinkle_mcore.cli.settings import MeshSettings, Precision, flag
from twinkle_mcore.cli.task_settings import TaskSettings
from twinkle_mcore.runtime.checks import positive_int
from twinkle_mcore.trainer.recipe import Recipe, default_learning_rate

SEVERAL = Parameter(consume_multiple=True)
_SECONDS = {"": 1, "s": 1, "m": 60, "h": 3600, "d": 86400}
_LORA = ("lora_rank", "lora_alpha", "lora_targets", "lora_target_parameters", "lora_dropout")
# Pairs that cannot go together. On the command line, either one displaces the other from a config file.
EXCLUSIVE = (
    ("steps", "epochs"),
    ("resume", "overwrite"),
    ("hold_out", "eval_data"),
    ("hold_out", "eval_split"),
    *((name, "full") for name in _LORA),
)


@Parameter(name="*", group="What is trained")
@dataclass(frozen=True, kw_only=True)
class TuningSettings:
    lora_rank: int | None = None
    """LoRA's rank. Default: 8."""
    lora_alpha: float | None = None
    """Default: four times the rank."""
    lora_targets: Annotated[tuple[str, ...], SEVERAL] = ()
    """Module names, such as q_proj v_proj. Default: all-linear."""
    lora_target_parameters: Annotated[tuple[str, ...], SEVERAL] = ()
    """Stacked experts to adapt too, such as experts.gate_up_proj experts.down_proj."""
    lora_dropout: float | None = None
    """Dropout on the inputs of LoRA. Default: 0."""
    full: bool = False
    """Train all the weights, in place of LoRA."""

    def lora(self) -> dict[str, Any] | None:
        """The checked keywords of a `LoraConfig`, or None for full fine-tuning."""
        refuse_conflicts(vars(self))
        if self.full:
            return None
        rank = positive_int("--lora-rank", 8 if self.lora_rank is None else self.lora_rank)
        alpha, dropout = 4 * rank if self.lora_alpha is None else self.lora_alpha, self.lora_dropout or 0.0
        _require(0 < alpha < math.inf, "lora_alpha", "above 0", alpha)
        _require(0 <= dropout < 1, "lora_dropout", "at least 0 and below 1", dropout)
        targets = sorted(set(_words(self.lora_targets)))
        return {
            "r": rank,
            "lora_alpha": int(alpha) if alpha == int(alpha) else alpha,
            "lora_dropout": dropout,
            "target_modules": "all-linear" if targets in ([], ["all-linear"]) else targets,
            "target_parameters": sorted(set(_words(self.lora_target_parameters))) or None,
        }


@Parameter(name="*", group="Optimizer (AdamW)")
@dataclass(frozen=True, kw_only=True)
class OptimizerSettings:
    lr: float | None = None
    """Peak learning rate. Default: 2e-4, or 1e-5 with --full; for dpo and grpo, 1e-5 or 1e-6."""
    schedule: Literal["cosine", "linear", "constant"] = "cosine"
    """The learning rate after the warm-up."""
    warmup: float = Recipe.warmup
    """A share of the steps if below 1, or their number."""
    min_lr: float = Recipe.min_lr
    """Where the schedule ends."""
    weight_decay: float = Recipe.weight_decay
    """On matrices; biases and norms have none."""
    max_grad_norm: float = Recipe.max_grad_norm
    """Gradients are clipped to this norm; 0 turns clipping off."""

    def recipe(self, default_rate: float) -> Recipe:
        rate = default_rate if self.lr is None else self.lr
        _require(0 < rate < math.inf, "lr", "above 0", rate)
        _require(0 <= self.min_lr <= rate, "min_lr", "from 0 to --lr", self.min_lr)
        _require(_is_share_or_count(self.warmup), "warmup", "a share below 1 or a whole number", self.warmup)
        for name in ("weight_decay", "max_grad_norm"):
            _require(0 <= getattr(self, name) < math.inf, name, "at least 0", getattr(self, name))
        return Recipe(learning_rate=rate, **{name: value for name, value in vars(self).items() if name != "lr"})


@Parameter(name="*", group="Evaluation")
@dataclass(frozen=True, kw_only=True)
class HeldOutSettings:
    eval_data: Annotated[tuple[str, ...], SEVERAL] = ()
    """Files, folders or hub ids to evaluate on."""
    eval_split: str | None = None
    """A split, such as validation, of --eval-data or else of --data."""
    hold_out: float | None = None
    """Evaluate on rows of --data that are then not trained on: a share if below 1, or their number."""
    eval_every: int | None = None
    """Steps between evaluations; the best checkpoint is kept. Default: an epoch."""

    @property
    def is_given(self) -> bool:
        return bool(self.eval_data) or self.eval_split is not None or self.hold_out is not None

    def check(self) -> None:
        if self.eval_every is not None and not self.is_given:
            raise ValueError("--eval-every needs rows to evaluate on: give --eval-data, --eval-split or --hold-out.")
        if self.hold_out is not None:
            valid = self.hold_out > 0 and _is_share_or_count(self.hold_out)
            _require(valid, "hold_out", "a share between 0 and 1 or a whole number", self.hold_out)


@Parameter(name="*")
@dataclass(frozen=True, kw_only=True)
class TrainSettings:
    model: str
    """A local folder, a Hugging Face id, hf://id or ms://id."""
    data: Annotated[tuple[str, ...], SEVERAL]
    """Files, folders or hub ids. With SOURCE:WEIGHT an epoch holds each of its rows that many times."""
    output: Path
    """The folder for the result, metrics.jsonl and checkpoints."""
    config: Path | None = None
    """A YAML file with any of these flags as its keys. The command line overrides it."""
    steps: int | None = None
    """Optimizer steps to run, in place of --epochs."""
    epochs: float | None = None
    """Passes over the data, such as 3 or 0.5. Default: 1."""
    batch_size: int = 8
    """Rows per step, over all ranks: samples, pairs for dpo, or prompts for grpo."""
    router_aux_loss_coef: float | None = None
    """The weight of the loss that evens out the experts' load. Default: 0, unless the model's config asks for it."""
    precision: Precision = "auto"
    """What the model computes in; `no` is fp32, and `fp8` needs Transformer Engine."""
    seed: int = 42
    """For the data order, the adapter's initial weights, dropout and sampling."""
    report_to: Annotated[tuple[str, ...], SEVERAL] = ()
    """wandb, tensorboard or both."""
    save_every: int | None = None
    """Write a resumable checkpoint after this many steps, in the background."""
    keep: int = 2
    """How many of the newest checkpoints stay."""
    max_time: str | None = None
    """Save and stop after this long: 90s, 30m, 4h or 3:50:00."""
    resume: bool = False
    """Go on from the newest checkpoint in --output, or start if there is none."""
    overwrite: bool = False
    """Delete an earlier run in --output."""
    objective: TaskSettings = field(default_factory=TaskSettings)
    reading: DataSettings = field(default_factory=DataSettings)
    tuning: TuningSettings = field(default_factory=TuningSettings)
    optimizer: OptimizerSettings = field(default_factory=OptimizerSettings)
    held_out: HeldOutSettings = field(default_factory=HeldOutSettings)
    parallel: MeshSettings = field(default_factory=MeshSettings)

    def check(self) -> None:
        values = self.by_flag()
        refuse_conflicts(values)
        for name in ("steps", "batch_size", "save_every", "keep", "eval_every"):
            if values[name] is not None:
                positive_int(flag(name), values[name])
        if self.epochs is not None:
            _require(0 < self.epochs < math.inf, "epochs", "above 0", self.epochs)
        _require(self.seed >= 0, "seed", "at least 0", self.seed)
        if (coefficient := self.router_aux_loss_coef) is not None:
            _require(0 <= coefficient < math.inf, "router_aux_loss_coef", "at least 0", coefficient)
        if not self.sources():
            raise ValueError("--data needs at least one file, folder or hub id.")
        self.reading.check()
        self.objective.check(self.reading)
        self.held_out.check()
        self.recipe()
        self.time_limit()

    def by_flag(self) -> dict[str, Any]:
        """Every setting, without the groups."""
        values: dict[str, Any] = {}
        for entry in fields(self):
            value: Any = getattr(self, entry.name)
            values |= asdict(value) if is_dataclass(value) and not isinstance(value, type) else {entry.name: value}
        return values

    def sources(self) -> list[DataSource]:
        return [DataSource.parse(text) for text in self.data]

    def recipe(self) -> Recipe:
        rate = default_learning_rate(self.tuning.lora() is not None, self.objective.learns_from_labels)
        return self.optimizer.recipe(rate)

    def reporters(self) -> list[str]:
        return [name for name in _words(self.report_to) if name != "none"]

    def time_limit(self) -> float:
        if self.max_time is None:
            return math.inf
        if clock := re.fullmatch(r"(\d+):(\d\d):(\d\d)", self.max_time):
            return 3600 * int(clock[1]) + 60 * int(clock[2]) + int(clock[3])
        if amount := re.fullmatch(r"(\d+(?:\.\d+)?)([smhd]?)", self.max_time):
            return float(amount[1]) * _SECONDS[amount[2]]
        raise ValueError(f"--max-time {self.max_time!r} is not a duration such as 90s, 30m, 4h or 3:50:00.")


def refuse_conflicts(values: dict[str, Any]) -> None:
    given = {name for name, value in values.items() if value is not None and value is not False and value != ()}
    for first, second in EXCLUSIVE:
        if {first, second} <= given:
            raise ValueError(f"Give {flag(first)} or {flag(second)}, not both.")


def _words(values: tuple[str, ...]) -> list[str]:
    """Names as they are typed: apart, or in one value with commas or spaces."""
    return " ".join(values).replace(",", " ").split()


def _is_share_or_count(value: float) -> bool:
    return 0 <= value < 1 or (value >= 1 and float(value).is_integer())


def _require(valid: bool, name: str, wanted: str, value: float) -> None:
    if not valid:
        raise ValueError(f"{flag(name)} must be {wanted}, not {value}.")
