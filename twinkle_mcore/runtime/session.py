"""The job-wide defaults that `initialize` sets."""

import os
import random
from collections.abc import Sequence
from dataclasses import dataclass

from twinkle_mcore.runtime import launcher
from twinkle_mcore.runtime.checks import one_of, positive_int
from twinkle_mcore.runtime.mesh import DeviceMesh, checked_device_type


@dataclass
class DeviceGroup:
    """A named set of devices. In local mode one group covers the job and chooses its device type."""

    name: str
    ranks: int | Sequence[int]
    device_type: str
    gpus_per_worker: int = 1
    visible_devices: str | None = None

    def __post_init__(self) -> None:
        self.device_type = checked_device_type(self.device_type)
        self.ranks = list(range(positive_int("ranks", self.ranks)) if isinstance(self.ranks, int) else self.ranks)


@dataclass
class _Defaults:
    mesh: DeviceMesh | None = None
    group: DeviceGroup | None = None
    seed: int = 42
    timeout: float = 1800.0


_defaults = _Defaults()


def initialize(
    mode: str = "local",
    nproc_per_node: int = 8,
    ncpu_proc_per_node: int = 8,
    seed: int = 42,
    full_determinism: bool = False,
    groups: Sequence[DeviceGroup] | None = None,
    global_device_mesh: DeviceMesh | None = None,
    lazy_collect: bool = True,
    name: str | None = None,
    notifier: object = None,
    *,
    timeout: float = 1800.0,
) -> None:
    """Set the default mesh, device type and seed. Optional on one device.

    `timeout` is how many seconds ranks wait for one that makes no progress.
    """
    from twinkle_mcore.runtime.device import select_device

    one_of("mode", mode, ("local",))
    if notifier is not None or name is not None or not lazy_collect:
        raise ValueError("`name`, `notifier` and `lazy_collect` have no meaning in local mode; leave them out.")
    positive_int("nproc_per_node", nproc_per_node)
    positive_int("ncpu_proc_per_node", ncpu_proc_per_node)
    if not timeout > 0:
        raise ValueError(f"timeout must be a positive number of seconds, not {timeout!r}.")
    group = _only_group(groups) if groups else None
    select_device(group.device_type if group else global_device_mesh.device_type if global_device_mesh else None)
    if global_device_mesh is not None:
        global_device_mesh.check_process_count()
    if group is not None and group.ranks != list(range(launcher.world_size())):
        raise ValueError(f"Group {group.name!r} has ranks {group.ranks}, but the job has {launcher.world_size()}.")
    _defaults.mesh, _defaults.group, _defaults.seed, _defaults.timeout = global_device_mesh, group, seed, timeout
    _seed_everything(seed, full_determinism)


def default_mesh() -> DeviceMesh:
    """The global mesh, or pure data parallelism over the job."""
    return _defaults.mesh or DeviceMesh.from_sizes(dp_size=None)


def default_seed() -> int:
    return _defaults.seed


def default_timeout() -> float:
    return _defaults.timeout


def default_device_type() -> str | None:
    return _defaults.group.device_type if _defaults.group else default_mesh().device_type


def get_device_placement(device_group: DeviceGroup | Sequence[DeviceGroup] | None = None) -> str:
    """A printable description of the job's devices and mesh."""
    from twinkle_mcore.runtime.device import best_device_type

    whole_job = DeviceGroup("default", launcher.world_size(), default_device_type() or best_device_type())
    chosen = device_group or _defaults.group or whole_job
    groups = [chosen] if isinstance(chosen, DeviceGroup) else chosen
    lines = [f"{group.name}: {group.device_type} ranks {group.ranks}" for group in groups]
    return "\n".join([*lines, f"mesh: {default_mesh()}"])


def _only_group(groups: Sequence[DeviceGroup]) -> DeviceGroup:
    if len(groups) > 1:
        raise ValueError("In local mode every rank runs the same script, so `groups` takes one DeviceGroup.")
    if groups[0].gpus_per_worker != 1 or groups[0].visible_devices is not None:
        raise ValueError("`gpus_per_worker` and `visible_devices` have no meaning in local mode; leave them out.")
    return groups[0]


def _seed_everything(seed: int, full_determinism: bool) -> None:
    import numpy
    import torch

    random.seed(seed)
    numpy.random.seed(seed % 2**32)
    torch.manual_seed(seed)
    if full_determinism:
        os.environ.setdefault("CUBLAS_WORKSPACE_CONFIG", ":4096:8")
        torch.use_deterministic_algorithms(True)
