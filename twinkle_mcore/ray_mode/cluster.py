"""Find or start a Ray cluster, and place a group's workers on it."""

import os
from collections import Counter
from collections.abc import Sequence
from typing import Any
from unittest import mock

import ray
from ray.util.placement_group import PlacementGroup, placement_group
from ray.util.scheduling_strategies import PlacementGroupSchedulingStrategy

from twinkle_mcore.ray_mode.worker import Worker
from twinkle_mcore.runtime.log import get_logger
from twinkle_mcore.runtime.session import DeviceGroup

_RESOURCES = {"cuda": "GPU", "npu": "NPU"}
_CPU_SHARE = 0.01  # of a core, so that ranks may outnumber cores
_own_node: str | None = None


def connect() -> None:
    """Use the cluster that the program has joined or that RAY_ADDRESS names. Ray stops one of our own at exit."""
    global _own_node
    if ray.is_initialized():
        return
    if os.environ.get("RAY_ADDRESS", "") not in ("", "local"):
        ray.init()
        return
    # Ray turns a loopback address into the machine's own, unless it is told that the cluster has one node.
    os.environ.update(RAY_ENABLE_WINDOWS_OR_OSX_CLUSTER="0", RAY_USAGE_STATS_ENABLED="0")
    with (
        mock.patch("ray._private.ray_constants.ENABLE_RAY_CLUSTER", False),
        # With the dashboard and statistics off, this process would still start and query cloud metadata services.
        mock.patch("ray._private.node.Node.start_api_server"),
    ):
        ray.init(address="local", include_dashboard=False)
    _own_node = ray.get_runtime_context().get_node_id()


def best_device_type() -> str:
    return next((kind for kind, resource in _RESOURCES.items() if ray.cluster_resources().get(resource)), "cpu")


def check_devices(groups: Sequence[DeviceGroup]) -> None:
    """Only on a cluster of our own, as another may grow."""
    if _own_node != ray.get_runtime_context().get_node_id():
        return
    wanted = Counter(group.device_type for group in groups for _ in range(group.size))
    for kind, resource in _RESOURCES.items():
        if wanted[kind] > (found := int(ray.cluster_resources().get(resource, 0))):
            raise ValueError(
                f"The groups need {wanted[kind]} {resource}s (device_type={kind!r}), and this machine has {found}."
            )


def reserve(group: DeviceGroup, per_node: int, timeout: float) -> PlacementGroup:
    """A bundle for each `per_node` ranks, which keeps neighbouring ranks on one node."""
    counts = [min(per_node, group.size - first) for first in range(0, group.size, per_node)]
    bundles = [{name: round(amount * count, 2) for name, amount in _needs(group).items()} for count in counts]
    placement = placement_group(bundles, strategy="PACK")
    if not placement.wait(min(timeout, 20)):
        get_logger().info("Group %r is waiting for Ray to find %s.", group.name, bundles)
        if not placement.wait(timeout):
            ray.util.remove_placement_group(placement)
            raise TimeoutError(
                f"In {timeout:g} s, Ray found no room for group {group.name!r}, which needs {bundles}, each on one "
                f"node (see nproc_per_node). Free now: {ray.available_resources()}."
            )
    return placement


def start_workers(group: DeviceGroup, placement: PlacementGroup, per_node: int) -> list[Any]:
    needs = _needs(group)
    actor: Any = ray.remote(num_cpus=needs.pop("CPU"), num_gpus=needs.pop("GPU", 0), resources=needs)(Worker)
    places = (PlacementGroupSchedulingStrategy(placement, rank // per_node) for rank in range(group.size))
    return [actor.options(scheduling_strategy=place).remote() for place in places]


def _needs(group: DeviceGroup) -> dict[str, float]:
    return {"CPU": _CPU_SHARE} | ({} if group.device_type == "cpu" else {_RESOURCES[group.device_type]: 1})
