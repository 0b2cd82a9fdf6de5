"""Training state on disk. It is stored as tiles of Hugging Face tensors, so that any mesh can read it."""

import io
import pickle
import random
from collections.abc import Iterator
from dataclasses import asdict, dataclass
from pathlib import Path
from typing import Any

import numpy as np
import torch
from torch import Tensor

from twinkle_mcore.bridge.backbone import Backbone
from twinkle_mcore.bridge.shards import Piece, counted_tiles
from twinkle_mcore.bridge.sources import TensorFiles, fill_pieces, tile_key
from twinkle_mcore.bridge.tiles import Tile
from twinkle_mcore.checkpoint.manifest import FileRecord
from twinkle_mcore.checkpoint.writer import write_tensors
from twinkle_mcore.engine.scoring import Totals
from twinkle_mcore.engine.training import TrainingState
from twinkle_mcore.runtime import launcher
from twinkle_mcore.runtime.files import flush_to_disk
from twinkle_mcore.runtime.messages import gather_values

STATE_FOLDER, TRAINER_STATE = "training_state", "trainer_state.json"
_SETTINGS = f"{STATE_FOLDER}/settings.pt"
_MASTER, _GRADIENT = "master", "pending_gradient"
_IMPLEMENTATION_OPTIONS = ("params", "fused", "foreach", "capturable")


@dataclass(frozen=True)
class StateSnapshot:
    """The small state as it was, and views of the large state, which must not change until it is written."""

    settings: bytes
    tiles: list[Tile]

    def copied(self) -> "StateSnapshot":
        tiles = [tile._replace(values=tile.values.to("cpu", copy=True)) for tile in self.tiles]
        return StateSnapshot(self.settings, tiles)

    def describe(self, folder: Path) -> None:
        (folder / STATE_FOLDER).mkdir()
        (folder / _SETTINGS).write_bytes(self.settings)

    def write(self, folder: Path) -> dict[str, FileRecord]:
        if not (folder / STATE_FOLDER).is_dir():
            raise FileNotFoundError(
                f"This rank cannot see {folder}: optimizer state needs a folder that all nodes share."
            )
        shapes = {tile_key(tile.name, tile.box): tuple(tile.values.shape) for tile in self.tiles}
        values = (tile.values for tile in self.tiles)
        return {self._own_file: write_tensors(folder / self._own_file, shapes, torch.float32, values)}

    def flush(self, folder: Path) -> None:
        flush_to_disk(folder / self._own_file)

    @property
    def _own_file(self) -> str:
        return f"{STATE_FOLDER}/rank-{launcher.rank():05d}.safetensors"


def _renamed(tiles: list[Tile], kind: str) -> Iterator[Tile]:
    return (tile._replace(name=f"{kind}/{tile.name}") for tile in tiles)


def snapshot(state: TrainingState, backbone: Backbone, with_masters: bool) -> StateSnapshot:
    """Collective. `with_masters` is needed unless the exported weights are the fp32 masters."""
    laid_out: dict[str, list[Piece]] = {_MASTER: state.masters} if with_masters else {}
    if state.has_pending_gradients:
        laid_out[_GRADIENT] = state.summed_gradients()
    shared: dict[str, Any] = {}  # such as Adam's step count, which all parameters agree on
    per_tensor: dict[tuple[str, str], Any] = {}
    for master in state.masters:
        for key, value in state.optimizer.state.get(master.values, {}).items():
            if not isinstance(value, Tensor) or value.ndim == 0:
                shared.setdefault(key, value)
            elif value.shape == master.values.shape:
                laid_out.setdefault(key, []).append(master.holding(value))
            else:
                per_tensor[master.shard.parts[0].name, key] = value.cpu()
    shared = {key: value.cpu() if isinstance(value, Tensor) else value for key, value in shared.items()}
    ranks = gather_values(
        (list(laid_out), shared, per_tensor, _random_state(backbone.device)), backbone.groups.host_world
    )
    settings = {
        "optimizer": state.recipe.name,
        "groups": [
            {name: value for name, value in group.items() if name not in _IMPLEMENTATION_OPTIONS}
            for group in state.optimizer.param_groups
        ],
        "kinds": sorted({kind for rank in ranks for kind in rank[0]}),
        "shared": {key: value for rank in ranks for key, value in rank[1].items()},
        "per_tensor": {key: value for rank in ranks for key, value in rank[2].items()},
        "random": [rank[3] for rank in ranks],
        "scheduler": state.scheduler_name,
        "scheduler_state": state.scheduler.state_dict() if state.scheduler else None,
        "loss_scale": asdict(state.loss_scale),
        "window": asdict(state.window),
        "steps": (state.steps, state.skipped_steps),
    }
    tiles = [tile for kind, own in laid_out.items() for tile in _renamed(counted_tiles(own, backbone.mesh), kind)]
    return StateSnapshot(_serialized(settings), tiles)


def _serialized(settings: dict[str, Any]) -> bytes:
    buffer = io.BytesIO()
    torch.save(settings, buffer)
    _deserialized(buffer.getvalue(), "The optimizer's or scheduler's state")
    return buffer.getvalue()


def _deserialized(data: bytes, origin: object) -> dict[str, Any]:
    try:
        return torch.load(io.BytesIO(data), map_location="cpu", weights_only=True)
    except (pickle.UnpicklingError, RuntimeError, EOFError):
        raise ValueError(f"{origin} must hold only tensors, numbers, strings and containers of them.") from None


def _random_state(device: torch.device) -> dict[str, Any]:
    name, keys, *rest = np.random.get_state()
    on_device = None if device.type == "cpu" else torch.get_device_module(device).get_rng_state()
    numpy_state = (name, np.asarray(keys).tolist(), *rest)
    return {"python": random.getstate(), "numpy": numpy_state, "torch": torch.get_rng_state(), device.type: on_device}


def _restore_random_state(saved: dict[str, Any], device: torch.device) -> None:
    random.setstate(saved["python"])
    np.random.set_state(saved["numpy"])
    torch.set_rng_state(saved["torch"])
    if saved.get(device.type) is not None:
        torch.get_device_module(device).set_rng_state(saved[device.type])


class _OneKind:
    def __init__(self, files: TensorFiles, kind: str) -> None:
        self._files, self._kind = files, kind

    def fill(self, tile: Tile) -> None:
        self._files.fill(next(_renamed([tile], self._kind)))


class SavedState:
    def __init__(self, folder: Path) -> None:
        paths = sorted((folder / STATE_FOLDER).glob("rank-*.safetensors"))
        if not paths or not (folder / _SETTINGS).is_file():
            raise FileNotFoundError(
                f"{folder} has no training state: it was saved without save_optimizer=True. "
                "To take its weights alone, use `load` or resume_only_model=True."
            )
        self._folder, self._files = folder, TensorFiles(paths)
        self._settings = _deserialized((folder / _SETTINGS).read_bytes(), folder / _SETTINGS)

    def check(self, optimizer: str, scheduler: str | None) -> None:
        for role, method, own in (
            ("optimizer", "set_optimizer", optimizer),
            ("scheduler", "set_lr_scheduler", scheduler),
        ):
            if (saved := self._settings[role]) != own:
                raise ValueError(
                    f"{self._folder} was saved with the {role} {saved}, but this model's is {own}. "
                    f"Before resuming, call {method} as the saving run did, or take the weights alone."
                )

    def restore(self, state: TrainingState, device: torch.device) -> None:
        """Everything but the weights, which the caller has loaded. It does not communicate."""
        settings = self._settings
        if _MASTER in settings["kinds"]:
            fill_pieces(state.masters, _OneKind(self._files, _MASTER))
        self._restore_optimizer(state)
        if state.scheduler is not None:
            state.scheduler.load_state_dict(settings["scheduler_state"])
        state.steps, state.skipped_steps = settings["steps"]
        scale = settings["loss_scale"]
        if state.loss_scale.dynamic and scale["dynamic"]:
            state.loss_scale.value, state.loss_scale.good_steps = scale["value"], scale["good_steps"]
        state.zero_grad()
        if _GRADIENT in settings["kinds"]:
            pieces = state.gradients.pieces_to_resume()
            fill_pieces(pieces, _OneKind(self._files, _GRADIENT))
            for piece in pieces:
                piece.values.mul_(state.loss_scale.value / scale["value"])
            state.window = Totals(**settings["window"])
        _restore_random_state(settings["random"][launcher.rank() % len(settings["random"])], device)
        self._files.close()

    def _restore_optimizer(self, state: TrainingState) -> None:
        settings, optimizer = self._settings, state.optimizer
        optimizer.state.clear()
        masters = {id(master.values): master for master in state.masters}
        restored = optimizer.state_dict()
        for group, numbered, saved in zip(
            optimizer.param_groups, restored["param_groups"], settings["groups"], strict=True
        ):
            numbered.update(saved)
            for number, values in zip(numbered["params"], group["params"], strict=True):
                if own := self._state_of(masters[id(values)]):
                    restored["state"][number] = own
        optimizer.load_state_dict(restored)

    def _state_of(self, master: Piece) -> dict[str, Any]:
        settings, name = self._settings, master.shard.parts[0].name
        # A step count of its own for each parameter: torch adds to it in place.
        own = {key: value.clone() if isinstance(value, Tensor) else value for key, value in settings["shared"].items()}
        for kind in settings["kinds"]:
            if kind not in (_MASTER, _GRADIENT) and any(
                f"{kind}/{p.name}" in self._files.shapes for p in master.shard.parts
            ):
                own[kind] = torch.zeros_like(master.values)
                fill_pieces([master.holding(own[kind])], _OneKind(self._files, kind))
        if settings["per_tensor"]:
            own |= {key: value for (owner, key), value in settings["per_tensor"].items() if owner == name}
        return own
