"""The process groups of a mesh."""

import atexit
import contextlib
import resource
import socket
import sys
from collections.abc import Callable
from datetime import timedelta
from typing import cast

import numpy as np
import torch
import torch.distributed as dist
from torch.distributed import distributed_c10d as c10d
from torch.distributed.device_mesh import DeviceMesh as TorchMesh

from twinkle_mcore.runtime import launcher, watchdog
from twinkle_mcore.runtime.device import total_memory
from twinkle_mcore.runtime.mesh import AXES, EXPERT_AXES, DeviceMesh
from twinkle_mcore.runtime.messages import gather_values, together_sharing
from twinkle_mcore.runtime.rendezvous import fresh_store
from twinkle_mcore.runtime.session import default_timeout

_BACKENDS = {"cpu": "gloo", "cuda": "nccl", "npu": "hccl"}
_made: dict[tuple[object, ...], dist.ProcessGroup] = {}


def _backend_timeout() -> timedelta:
    # Longer than the watchdog's, which can say who is stuck.
    return timedelta(seconds=2 * default_timeout() + 60)


def join_job(device: torch.device) -> None:
    """Connect to the other ranks, once. A group that the user has already set up is kept."""
    if launcher.world_size() > 1:
        _allow_many_connections()
    if not dist.is_initialized():
        if launcher.world_size() == 1:
            dist.init_process_group("gloo", store=dist.HashStore(), rank=0, world_size=1)
        else:
            dist.init_process_group(
                _BACKENDS[device.type],
                store=fresh_store(_backend_timeout()),
                rank=launcher.rank(),
                world_size=launcher.world_size(),
                timeout=_backend_timeout(),
            )
        atexit.register(_leave_job)
    if (dist.get_rank(), dist.get_world_size()) != (launcher.rank(), launcher.world_size()):
        raise ValueError("torch.distributed was set up by hand: also set the RANK and WORLD_SIZE variables to match.")
    if launcher.world_size() > 1:
        stream = None if device.type == "cpu" else torch.get_device_module(device).default_stream(device)
        watchdog.start(c10d._get_default_store(), stream)


def _leave_job() -> None:
    if error := getattr(sys, "last_exc", None):
        # The other ranks may be in a collective, and an orderly exit would wait for them.
        watchdog.announce_failure(error)
        return
    watchdog.stop()
    if dist.is_initialized():
        dist.destroy_process_group()
    _made.clear()


def _allow_many_connections() -> None:
    """gloo connects every pair in a group, so from some 500 ranks on the usual limit of 1,024 open files is too low."""
    _, hard = resource.getrlimit(resource.RLIMIT_NOFILE)
    with contextlib.suppress(ValueError, OSError):  # macOS refuses its own hard limit
        resource.setrlimit(resource.RLIMIT_NOFILE, (hard, hard))


def _members_can_meet_alone() -> bool:
    """Collective: whether a group can be made without the ranks outside it.

    torch then names it from its ranks and a count of earlier groups, which a user's own groups can make unequal. With a
    device bound to the job, NCCL splits the job's communicator, which takes every rank.
    """
    state = dist.get_pg_count(), len(c10d._world.pg_names), c10d._get_default_group().bound_device_id is not None
    return set(gather_values(state, host_world())) == {(*state[:2], False)}


def _group(rows: np.ndarray, backend: str, purpose: str = "", alone: bool = False) -> dist.ProcessGroup:
    """The row that holds this rank. The whole table is the key, so that all ranks reuse a group or none does.

    A rank that is in no row gets a group of its own, which keeps the ranks' counts of groups equal.
    """
    key = rows.tobytes(), len(rows), backend, purpose
    if key not in _made:
        group: object
        if alone:
            (own,) = rows[(rows == launcher.rank()).any(axis=1)].tolist() or [[launcher.rank()]]
            group = dist.new_group(own, _backend_timeout(), backend, use_local_synchronization=True)
        else:
            others = np.delete(np.arange(launcher.world_size()), rows.ravel())[:, None]
            group, _ = dist.new_subgroups_by_enumeration(rows.tolist() + others.tolist(), _backend_timeout(), backend)
        _made[key] = cast(dist.ProcessGroup, group)
    return _made[key]


def host_world(purpose: str = "") -> dist.ProcessGroup:
    """All ranks, for small messages between hosts. Another thread needs a `purpose`, and so a group, of its own."""
    return _group(np.arange(launcher.world_size())[None], "gloo", purpose)


@watchdog.watched()
def on_first_rank[T](work: Callable[[], T]) -> T:
    """Every rank gets the result, or the error."""
    _, results = together_sharing(
        "the first rank's work", host_world(), lambda: work() if launcher.is_master() else None, lambda x: x
    )
    return cast(T, results[0])


def _check_own_gpus(device: torch.device) -> None:
    gpus = gather_values((socket.gethostname(), str(torch.cuda.get_device_properties(device).uuid)), host_world())
    owners: dict[tuple[str, str], int] = {}
    for rank, gpu in enumerate(gpus):
        if (first := owners.setdefault(gpu, rank)) < rank:
            raise ValueError(f"Ranks {first} and {rank} have the same GPU on {gpu[0]}. Start one process per GPU.")


class _SlicedOnce(TorchMesh):
    """FSDP slices a mesh for every parameter, and each slice would keep its own list of all the mesh's ranks."""

    def __getitem__(self, names: str | tuple[str, ...]) -> TorchMesh:
        slices = vars(self).setdefault("_slices", {})
        if names not in slices:
            slices[names] = super().__getitem__(names)
        return slices[names]


class MeshGroups:
    """This rank's group along each combination of axes that the engine reduces over."""

    def __init__(self, mesh: DeviceMesh, device: torch.device) -> None:
        join_job(device)
        self.mesh, self.device = mesh, device
        backend = _BACKENDS[device.type] if mesh.world_size > 1 else "gloo"
        alone = _members_can_meet_alone()

        def along(*axes: str, backend: str = backend) -> dist.ProcessGroup:
            return _group(self._rows(*axes), backend, alone=alone)

        if device.type == "cuda" and mesh.world_size > 1:
            _check_own_gpus(device)
        self.tp, self.cp, self.pp = along("tp"), along("cp"), along("pp")
        self.tp_cp = along("cp", "tp")
        self.data = along("dp", "fsdp")
        self.data_cp = along("dp", "fsdp", "cp")
        self.stage = along("dp", "fsdp", "cp", "tp")
        self.world = along(*AXES)
        self.fsdp, self.fsdp_replicas = along("fsdp"), along("dp", "cp")
        self.ep, self.etp, self.etp_ep = along("ep"), along("etp"), along("ep", "etp")
        self.expert_data, self.expert_stage = along("expert_data"), along("expert_data", "etp")
        ends = self._rows("pp")[:, sorted({0, mesh.pp_world_size - 1})]
        ends_group = _group(ends, backend, alone=alone)
        self.first_and_last_stage = ends_group if launcher.rank() in ends else None
        self.host_data, self.host_pp = along("dp", "fsdp", backend="gloo"), along("pp", backend="gloo")
        self.host_world = host_world()
        self.saving = host_world("saving")
        self.least_memory = min(gather_values(total_memory(device), self.host_world))

    def _rows(self, *axes: str) -> np.ndarray:
        """One row of ranks for each group that varies only along `axes`."""
        names = AXES if set(axes) <= set(AXES) else EXPERT_AXES
        shape = [getattr(self.mesh, f"{name}_world_size") for name in names]
        inner = [names.index(axis) for axis in axes]
        ranks = np.arange(self.mesh.world_size).reshape(shape)
        size = int(np.prod([shape[index] for index in inner]))
        return np.moveaxis(ranks, inner, list(range(-len(inner), 0))).reshape(-1, size)

    def expert_fsdp_mesh(self) -> TorchMesh:
        return TorchMesh.from_group(self.expert_data, self.device.type, mesh_dim_names=("shard",))

    def fsdp_mesh(self) -> TorchMesh:
        if self.fsdp_replicas.size() == 1:
            return TorchMesh.from_group(self.fsdp, self.device.type, mesh_dim_names=("shard",))
        ranks = next(row for row in self._rows("dp", "cp", "fsdp") if launcher.rank() in row)
        mesh = TorchMesh.from_group(
            [self.fsdp_replicas, self.fsdp],
            self.device.type,
            mesh=torch.tensor(ranks).view(-1, self.fsdp.size()),
            mesh_dim_names=("replicate", "shard"),
        )
        mesh.__class__ = _SlicedOnce  # `from_group` cannot make a subclass
        return mesh


class LoneGroups(MeshGroups):
    """For a model that is built only to be looked at. Every group is this process alone, outside any job."""

    def __init__(self) -> None:
        self.mesh, self.device = DeviceMesh(), torch.device("meta")
        self._alone = dist.ProcessGroup(dist.HashStore(), 0, 1)

    def __getattr__(self, name: str) -> dist.ProcessGroup:
        return self._alone
