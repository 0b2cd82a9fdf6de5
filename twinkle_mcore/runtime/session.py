"""The job-wide defaults that `initialize` sets."""

import importlib
import importlib.util
import os
import random
from collections.abc import Sequence
from dataclasses import dataclass
from typing import Any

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

    @property
    def size(self) -> int:
        return self.ranks if isinstance(self.ranks, int) else len(self.ranks)


@dataclass
class _Defaults:
    mesh: DeviceMesh | None = None
    group: DeviceGroup | None = None
    seed: int = 42
    timeout: float = 1800.0
    driver: Any = None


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
    """Set the default mesh, device type and seed. Optional on one device. `mode='ray'` starts the workers.

    `timeout` is how many seconds ranks wait for one that makes no progress.
    """
    one_of("mode", mode, ("local", "ray"))
    if notifier is not None or name is not None:
        raise ValueError("`name` and `notifier` have no meaning here; leave them out.")
    if mode == "local" and not lazy_collect:
        raise ValueError("`lazy_collect` has no meaning in local mode; leave it out.")
    positive_int("nproc_per_node", nproc_per_node)
    positive_int("ncpu_proc_per_node", ncpu_proc_per_node)
    if not timeout > 0:
        raise ValueError(f"timeout must be a positive number of seconds, not {timeout!r}.")
    if any(group.gpus_per_worker != 1 or group.visible_devices is not None for group in groups or ()):
        raise ValueError("Each rank has one device, so leave out `gpus_per_worker` and `visible_devices`.")
    if mode == "ray":
        group = None
        _check_ray_job(groups or (), global_device_mesh)
    else:
        group = _local_group(groups or (), global_device_mesh)
    earlier, _defaults.driver = _defaults.driver, None
    if earlier is not None:
        earlier.close()
    if mode == "ray":
        per_node = {"cpu": ncpu_proc_per_node, "cuda": nproc_per_node, "npu": nproc_per_node}
        settings = {"seed": seed, "full_determinism": full_determinism, "timeout": timeout}
        # By name: that package is built on the model and the sampler, which are built on this one.
        driver = importlib.import_module("twinkle_mcore.ray_mode.driver")
        _defaults.driver = driver.Driver(groups or (), global_device_mesh, per_node, settings)
    _defaults.mesh, _defaults.group, _defaults.seed, _defaults.timeout = global_device_mesh, group, seed, timeout
    _seed_everything(seed, full_determinism)


def ray_driver() -> Any:
    """The `ray_mode.driver.Driver`, or None in local mode and on a worker."""
    return _defaults.driver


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
    chosen = device_group or (_defaults.driver and _defaults.driver.groups) or _defaults.group or whole_job
    groups = [chosen] if isinstance(chosen, DeviceGroup) else chosen
    lines = [f"{group.name}: {group.device_type} ranks {group.ranks}" for group in groups]
    return "\n".join([*lines, f"mesh: {default_mesh()}"])


def _local_group(groups: Sequence[DeviceGroup], mesh: DeviceMesh | None) -> DeviceGroup | None:
    from twinkle_mcore.runtime.device import select_device

    if len(groups) > 1:
        raise ValueError("In local mode every rank runs the same script, so `groups` takes one DeviceGroup.")
    group = groups[0] if groups else None
    select_device(group.device_type if group else mesh.device_type if mesh else None)
    if mesh is not None:
        mesh.check_process_count()
    if group is not None and group.ranks != list(range(launcher.world_size())):
        raise ValueError(f"Group {group.name!r} has ranks {group.ranks}, but the job has {launcher.world_size()}.")
    return group


def _check_ray_job(groups: Sequence[DeviceGroup], mesh: DeviceMesh | None) -> None:
    if launcher.world_size() > 1:
        raise ValueError("With mode='ray' one driver starts the ranks: run the script with python, not a launcher.")
    sizes = {group.name: group.size for group in groups}
    if len(sizes) < len(groups) or 0 in sizes.values():
        raise ValueError("Each DeviceGroup needs a name of its own and at least one rank.")
    if groups and mesh and mesh.world_size not in sizes.values():
        raise ValueError(f"The global mesh ({mesh}) has {mesh.world_size} ranks, and fits none of the groups {sizes}.")
    if importlib.util.find_spec("ray") is None:
        raise ImportError("mode='ray' needs Ray: pip install 'twinkle-mcore[ray]'.")


def _seed_everything(seed: int, full_determinism: bool) -> None:
    import numpy
    import torch

    random.seed(seed)
    numpy.random.seed(seed % 2**32)
    torch.manual_seed(seed)
    if full_determinism:
        os.environ.setdefault("CUBLAS_WORKSPACE_CONFIG", ":4096:8")
        torch.use_deterministic_algorithms(True)
