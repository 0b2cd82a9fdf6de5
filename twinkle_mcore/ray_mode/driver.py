"""What `initialize(mode='ray')` sets up: a team of workers for each group."""

import atexit
import inspect
import os
import weakref
from collections.abc import Mapping, Sequence
from typing import Any

import ray

from twinkle_mcore.model import TwinkleModel
from twinkle_mcore.ray_mode import cluster, worker
from twinkle_mcore.ray_mode.model import RemoteModel
from twinkle_mcore.ray_mode.sampler import RemoteSampler
from twinkle_mcore.ray_mode.team import Team
from twinkle_mcore.runtime.mesh import DeviceMesh
from twinkle_mcore.runtime.session import DeviceGroup


class Driver:
    def __init__(
        self,
        groups: Sequence[DeviceGroup],
        mesh: DeviceMesh | None,
        per_node: Mapping[str, int],
        settings: Mapping[str, Any],
    ) -> None:
        """`per_node` is by device type, and `settings` are for each worker's own `initialize`."""
        cluster.connect()
        size, device_type = (mesh.world_size, mesh.device_type) if mesh else (1, None)
        self.groups = list(groups) or [DeviceGroup("default", size, device_type or cluster.best_device_type())]
        cluster.check_devices(self.groups)
        self._teams: dict[str, Team] = {}
        self._placements: list[Any] = []
        self._models: weakref.WeakSet[RemoteModel] = weakref.WeakSet()
        try:
            for group in self.groups:
                self._placements.append(cluster.reserve(group, per_node[group.device_type], settings["timeout"]))
                actors = cluster.start_workers(group, self._placements[-1], per_node[group.device_type])
                self._teams[group.name] = Team(group.name, actors)
            self._join(mesh, settings)
        except BaseException:
            self._stop()
            raise
        atexit.register(self.close)

    def _join(self, mesh: DeviceMesh | None, settings: Mapping[str, Any]) -> None:
        teams = self._teams.values()
        stores = [team.start(worker.open_store, [(rank,) for rank in range(len(team))]) for team in teams]
        chosen = os.environ.get("OMP_NUM_THREADS", "")
        cores = min(node["Resources"]["CPU"] for node in ray.nodes() if node["Resources"].get("CPU"))
        threads = max(1, int(chosen if chosen.isdigit() else cores // sum(map(len, teams))))
        joining = []
        for group, team, store in zip(self.groups, teams, stores, strict=True):
            own = {**settings, "global_device_mesh": mesh if mesh and mesh.world_size == group.size else None}
            address = store.result(0)
            joining.append(team.start(worker.join, [(rank, group, address, threads, own) for rank in range(len(team))]))
        for pending in joining:
            pending.wait()

    def place(self, kind: type, arguments: Sequence[Any], keywords: Mapping[str, Any]) -> Any:
        """Construct a model or a sampler on the group that its `remote_group` names."""
        bound = inspect.signature(kind).bind(*arguments, **keywords)
        given = {**bound.arguments, **keywords}
        team, mesh = self._team(given.get("remote_group")), given.get("device_mesh")
        if mesh is not None and mesh.world_size != len(team):
            raise ValueError(f"The mesh ({mesh}) has {mesh.world_size} ranks, but group {team.name!r} has {len(team)}.")
        if "remote_group" in bound.arguments:
            bound.arguments["remote_group"] = None
        local = {name: value for name, value in bound.kwargs.items() if name != "remote_group"}
        if not issubclass(kind, TwinkleModel):
            return RemoteSampler(team, kind, bound.args, local, self._models)
        model = RemoteModel(team, kind, bound.args, local)
        self._models.add(model)
        return model

    def _team(self, name: str | None) -> Team:
        if name is None and len(self._teams) == 1:
            (name,) = self._teams
        if name not in self._teams:
            raise ValueError(f"remote_group must be one of {', '.join(map(repr, self._teams))}, not {name!r}.")
        return self._teams[name]

    def close(self) -> None:
        atexit.unregister(self.close)
        if not ray.is_initialized():
            return
        try:
            for team in self._teams.values():
                if team.saves_in_background and not team.why_stopped:
                    team.run(worker.drop)
        finally:
            self._stop()

    def _stop(self) -> None:
        for team in self._teams.values():
            team.stop("`initialize` has been called again.")
        while self._placements:
            ray.util.remove_placement_group(self._placements.pop())
