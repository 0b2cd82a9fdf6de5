"""The flags that say what `train` optimizes."""

from dataclasses import dataclass, replace
from pathlib import Path
from typing import Annotated, Any, Literal, NamedTuple, Self

from cyclopts import Parameter

from twinkle_mcore.cli.data_source import DataSettings
from twinkle_mcore.cli.settings import flag
from twinkle_mcore.runtime.checks import non_negative, one_of, positive, positive_int

# Each task takes the flags that it has here, with these defaults. SimPO's beta is on another scale.
_DEFAULTS: dict[str, dict[str, Any]] = {
    "sft": {},
    "dpo": {"loss_type": "sigmoid", "beta": 0.1},
    "grpo": {
        "reward": (),
        "loss_type": "grpo",
        "beta": 0.0,
        "num_generations": 8,
        "max_completion_length": 256,
        "temperature": 1.0,
    },
    "gkd": {"teacher": None, "beta": 0.5, "temperature": 1.0},
}
_SIMPO_BETA = 2.5
_LOSS_TYPES = {
    "dpo": ("sigmoid", "hinge", "ipo", "kto_pair", "simpo", "cpo", "orpo"),
    "grpo": ("grpo", "bnpo", "dr_grpo"),
}
# A pair must stay two samples, and a prompt must keep the end that asks for an answer.
_REFUSED_TRUNCATIONS = {"dpo": ("split",), "grpo": ("split", "right")}


class RewardSource(NamedTuple):
    """A built-in reward, or a name in a Python file."""

    file: Path | None
    name: str

    @classmethod
    def parse(cls, text: str) -> Self:
        file, _, name = text.rpartition(":")
        if not name.isidentifier() or (file and not file.endswith(".py")):
            raise ValueError(f"--reward {text} must be a built-in reward's name, or look like file.py:function.")
        if file and not Path(file).expanduser().is_file():
            raise FileNotFoundError(f"The reward file {file} does not exist.")
        return cls(Path(file).expanduser().absolute() if file else None, name)

    def __str__(self) -> str:
        return f"{self.file}:{self.name}" if self.file else self.name


@Parameter(name="*", group="Task")
@dataclass(frozen=True, kw_only=True)
class TaskSettings:
    task: Literal["sft", "dpo", "grpo", "gkd"] = "sft"
    """Learn from answers, from preference pairs, from rewards for sampled completions, or from a teacher."""
    teacher: str | None = None
    """For gkd: the model to distil, with the same tokenizer."""
    reward: Annotated[tuple[str, ...], Parameter(consume_multiple=True)] = ()
    """For grpo: GSM8KAccuracyReward, GSM8KFormatReward or file.py:function. Several are summed."""
    loss_type: str | None = None
    """For dpo: sigmoid (the default), hinge, ipo, kto_pair, simpo, cpo or orpo. For grpo: grpo, bnpo or dr_grpo."""
    beta: float | None = None
    """For dpo, its scale (default 0.1). For grpo, the KL penalty (0). For gkd, 0 is forward KL, 1 reverse (0.5)."""
    num_generations: int | None = None
    """For grpo: completions of each prompt. Default: 8."""
    max_completion_length: int | None = None
    """For grpo: the most tokens in a completion. Default: 256."""
    temperature: float | None = None
    """For grpo, of sampling; for gkd, of both softmaxes. Default: 1."""

    def applied(self) -> dict[str, Any]:
        """The task's own settings, with their defaults filled in."""
        given = {name: value for name, value in vars(self).items() if name != "task" and value not in (None, ())}
        for name in given:
            if name not in _DEFAULTS[self.task]:
                takers = " or ".join(task for task, own in _DEFAULTS.items() if name in own)
                raise ValueError(f"{flag(name)} does not apply to --task {self.task}, only to {takers}.")
        return _DEFAULTS[self.task] | ({"beta": _SIMPO_BETA} if self.loss_type == "simpo" else {}) | given

    def check(self, reading: DataSettings) -> None:
        own = replace(self, **self.applied())
        if self.task == "gkd" and not self.teacher:
            raise ValueError("--task gkd needs --teacher.")
        if self.task == "grpo" and not self.reward:
            raise ValueError("--task grpo needs --reward.")
        if len({source.name for source in self.rewards()}) < len(self.reward):
            raise ValueError("Each --reward is logged under its name, so no two may have the same one.")
        if own.loss_type is not None:
            one_of("--loss-type", own.loss_type, _LOSS_TYPES[self.task])
        if own.beta is not None:
            beta = (positive if self.task == "dpo" else non_negative)("--beta", own.beta)
            if self.task == "gkd" and beta > 1:
                raise ValueError(f"--beta must be from 0 to 1 for --task gkd, not {beta}.")
        if own.temperature is not None:
            positive("--temperature", own.temperature)
        if own.max_completion_length is not None:
            positive_int("--max-completion-length", own.max_completion_length)
        if own.num_generations is not None and own.num_generations < 2:
            raise ValueError("--num-generations must be at least 2, as a completion is compared with its group.")
        if reading.truncation in _REFUSED_TRUNCATIONS.get(self.task, ()):
            raise ValueError(f"--truncation {reading.truncation} does not apply to --task {self.task}.")
        if reading.each_turn and not self.learns_from_labels:
            raise ValueError(f"--each-turn does not apply to --task {self.task}.")

    @property
    def learns_from_labels(self) -> bool:
        return self.task in ("sft", "gkd")

    def rewards(self) -> list[RewardSource]:
        return [RewardSource.parse(text) for text in self.reward]
