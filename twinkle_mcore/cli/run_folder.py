"""A run's output folder: its settings, metrics and checkpoints."""

import json
import math
import re
from collections.abc import Mapping
from pathlib import Path
from typing import Any

from twinkle_mcore.checkpoint import folder as checkpoint_folder
from twinkle_mcore.cli.settings import flag
from twinkle_mcore.runtime.files import read_json, replace_text

FORMAT_VERSION = 1


class RunFolder:
    """Every rank may read it; only the first writes."""

    def __init__(self, path: Path) -> None:
        self.path = path.expanduser()
        self.checkpoints = self.path / "checkpoints"
        self._record, self._metrics = self.path / "run.json", self.path / "metrics.jsonl"

    def check_usable(self, *, resume: bool, overwrite: bool) -> None:
        checkpoint_folder.check_destination(self.path)
        used = (
            self._record.exists()
            or self._metrics.exists()
            or self.saved_steps()
            or checkpoint_folder.is_ours(self.path)
        )
        if used and not overwrite and not (resume and self._record.exists()):
            choices = "--resume to continue it, " * self._record.exists() + "--overwrite to replace it"
            raise FileExistsError(f"{self.path} holds an earlier run. Pass {choices}, or another --output.")

    def holds(self, model: Path) -> bool:
        """Whether a model folder is this run's result or one of its checkpoints."""
        return model.resolve() == self.path.resolve() or model.resolve().parent == self.checkpoints.resolve()

    def finished_steps(self, identity: Mapping[str, Any]) -> int:
        """The length of the run if it ended, else 0. It refuses to continue a different run."""
        if not self._record.exists():
            return 0
        record = read_json(self._record)
        if record.get("format_version") != FORMAT_VERSION:
            raise ValueError(
                f"{self._record} has format version {record.get('format_version')!r}, not {FORMAT_VERSION}."
            )
        for name, value in identity.items():
            if (earlier := record.get("settings", {}).get(name)) != value:
                raise ValueError(
                    f"The run in {self.path} has {flag(name)} {earlier}, so it cannot resume with {value}."
                )
        return int(record.get("finished_steps", 0))

    def saved_steps(self) -> list[int]:
        names = (re.fullmatch(r"step-([1-9]\d*)", path.name) for path in self.checkpoints.glob("step-*"))
        return sorted(int(name[1]) for name in names if name)

    def checkpoint(self, step: int) -> Path:
        return self.checkpoints / f"step-{step}"

    def start(self, identity: Mapping[str, Any], step: int, overwrite: bool) -> None:
        """Rows logged after the checkpoint are dropped, as those steps run again."""
        self.path.mkdir(parents=True, exist_ok=True)
        if overwrite:
            self.prune(keep=0)
            checkpoint_folder.remove_own_files(self.path)
        checkpoint_folder.remove_leftovers(self.checkpoints)
        self.record(identity, finished_steps=0)
        lines = (
            self._metrics.read_text(encoding="utf-8").splitlines(keepends=True)
            if step and self._metrics.exists()
            else []
        )
        replace_text(self._metrics, "".join(line for line in lines[:step] if line.endswith("\n")))

    def record(self, identity: Mapping[str, Any], finished_steps: int) -> None:
        content = {"format_version": FORMAT_VERSION, "settings": identity, "finished_steps": finished_steps}
        replace_text(self._record, json.dumps(content, indent=2))

    def log(self, row: Mapping[str, Any]) -> None:
        # JSON has no NaN or infinity.
        valid = {
            name: None if isinstance(value, float) and not math.isfinite(value) else value
            for name, value in row.items()
        }
        with self._metrics.open("a", encoding="utf-8") as file:
            file.write(json.dumps(valid) + "\n")

    def prune(self, keep: int) -> None:
        for step in self.saved_steps()[: -keep or None]:
            checkpoint_folder.remove(self.checkpoint(step))
