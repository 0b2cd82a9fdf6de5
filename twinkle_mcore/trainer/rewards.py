"""A run's reward functions: loading them, and calling them on completions."""

import functools
import importlib.util
import math
import sys
from collections.abc import Callable, Mapping, Sequence
from pathlib import Path
from types import ModuleType
from typing import Any

from twinkle_mcore.reward import REWARDS
from twinkle_mcore.reward.base import find_ground_truth
from twinkle_mcore.runtime.checks import one_of

type RewardFunction = Callable[[list[Any], list[Any]], Any]


def load_rewards(sources: Sequence[tuple[Path | None, str]]) -> dict[str, RewardFunction]:
    """From each one's file, which a built-in one lacks, and its name. A class is built without arguments."""
    run_file, rewards = functools.cache(_run_file), {}
    for file, name in sources:
        if file is None:
            one_of("--reward", name, tuple(REWARDS))
        try:
            found: Any = REWARDS[name] if file is None else getattr(run_file(file), name, None)
            rewards[name] = found() if isinstance(found, type) else found
        except Exception as error:
            raise ValueError(f"Loading the reward {file}:{name} failed with {_described(error)}") from error
        if not callable(rewards[name]):
            raise ValueError(f"{file} has no function or Reward class named {name}.")
    return rewards


def _run_file(file: Path) -> ModuleType:
    spec = importlib.util.spec_from_file_location(f"_reward_file_{file.stem}", file)
    assert spec is not None and spec.loader is not None
    if str(file.parent) not in sys.path:
        sys.path.append(str(file.parent))  # for the modules beside it
    module = sys.modules[spec.name] = importlib.util.module_from_spec(spec)
    spec.loader.exec_module(module)
    return module


def score(name: str, reward: RewardFunction, trajectories: Sequence[Mapping[str, Any]]) -> list[float]:
    if not trajectories:
        return []
    try:
        returned = reward(list(trajectories), list(map(find_ground_truth, trajectories)))
    except Exception as error:
        raise ValueError(f"The reward {name}(trajectories, ground_truths) failed with {_described(error)}") from error
    wanted = f"The reward {name} must return a finite number for each of its {len(trajectories)} trajectories"
    try:
        values = [float(value) for value in returned]
    except (TypeError, ValueError):
        values = []
    if len(values) != len(trajectories) or not all(map(math.isfinite, values)):
        raise ValueError(f"{wanted}, not {returned!r:.200}.")
    return values


def _described(error: Exception) -> str:
    return f"{type(error).__name__}: {error}"
