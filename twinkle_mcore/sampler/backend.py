"""What a sampler needs from the thing that computes its tokens."""

from dataclasses import dataclass
from pathlib import Path
from typing import Any, Protocol

import torch

from twinkle_mcore.checkpoint.weights import saved_lora_config
from twinkle_mcore.model.policy import Policy
from twinkle_mcore.model.slot import Slot
from twinkle_mcore.sampler.job import Job


@dataclass(frozen=True)
class SavedAdapter:
    """Differs from an earlier one of the same folder once that has been written again."""

    folder: Path
    stamps: tuple[tuple[int, ...], ...]

    @classmethod
    def at(cls, folder: Path) -> "SavedAdapter":
        saved_lora_config(folder)
        files = (path.stat() for path in sorted(folder.glob("adapter_*")))
        return cls(folder.resolve(), tuple((file.st_ino, file.st_size, file.st_mtime_ns) for file in files))


type Adapter = Slot | SavedAdapter | None


@dataclass(frozen=True)
class Setup:
    """Where an engine runs and whose weights it has. A change means a new engine."""

    model_id: str
    policy: Policy | None
    device: torch.device
    tp_size: int


class Engine(Protocol):
    @property
    def max_length(self) -> int:
        """Of a prompt and its completion together."""

    @property
    def jobs(self) -> list[Job]:
        """Those that have not finished."""

    def add(self, job: Job) -> None: ...

    def step(self) -> list[Job]: ...

    def abort(self, job: Job) -> None: ...


class Backend(Protocol):
    @property
    def engine(self) -> Engine: ...

    def prepare(self, adapter: Adapter, merge: bool) -> Any:
        """Collective. Catch up with the trainer, and return the adapter in the form that the engine's jobs take."""

    def reset_prefix_cache(self) -> None: ...

    def sleep(self) -> bool:
        """Free device memory until the next `prepare`. False means that only dropping the backend can."""

    def close(self) -> None: ...
