"""The process groups of a mesh."""

import atexit
import functools
import socket
import sys
from collections.abc import Callable
from datetime import timedelta
from typing import cast

import numpy as np
import torch
import torch.distributed as dist
from torch.distributed.device_mesh import DeviceMesh as TorchMesh

from twinkle_mcore.runtime import launcher, watchdog
from twinkle_mcore.runtime.device import total_memory
from twinkle_mcore.runtime.mesh import AXES, EXPERT_AXES, DeviceMesh
from twinkle_mcore.runtime.messages import gather_values, together_sharing
from twinkle_mcore.runtime.rendezvous import fresh_store
from twinkle_mcore.runtime.session import default_timeout

_BACKENDS = {"cpu": "gloo", "cuda": "nccl", "npu": "hccl"}
type _Partition = tuple[tuple[int, ...], ...]


def _backend_timeout() -> timedelta:
    # Longer than the watchdog's, which can say who is stuck.
    return timedelta(seconds=2 * default_timeout() + 60)


def join_job(device: torch.device) -> None:
    """Connect to the other ranks, once. A group that the user has already set up is kept."""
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
        watchdog.start(dist.distributed_c10d._get_default_store(), stream)


def _leave_job() -> None:
    if error := getattr(sys, "last_exc", None):
        # The other ranks may be in a collective, and an orderly exit would wait for them.
        watchdog.announce_failure(error)
        return
    watchdog.stop()
    if dist.is_initialized():
        dist.destroy_process_group()
    _own_group.cache_clear()


@functools.cache
def _own_group(partition: _Partition, backend: str, purpose: str = "") -> dist.ProcessGroup | None:
    """Create every group of the partition, as all ranks must, and return the one that holds this rank."""
    group, _ = dist.new_subgroups_by_enumeration([list(ranks) for ranks in partition], _backend_timeout(), backend)
    return group if isinstance(group, dist.ProcessGroup) else None


def _group(ranks: np.ndarray, backend: str, purpose: str = "") -> dist.ProcessGroup:
    group = _own_group(tuple(map(tuple, ranks.tolist())), backend, purpose)
    assert group is not None
    return group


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
    for rank, gpu in enumerate(gpus):
        if (first := gpus.index(gpu)) < rank:
            raise ValueError(f"Ranks {first} and {rank} have the same GPU on {gpu[0]}. Start one process per GPU.")


class MeshGroups:
    """This rank's group along each combination of axes that the engine reduces over."""

    def __init__(self, mesh: DeviceMesh, device: torch.device) -> None:
        join_job(device)
        self.mesh, self.device = mesh, device
        backend = _BACKENDS[device.type] if mesh.world_size > 1 else "gloo"

        def along(*axes: str) -> dist.ProcessGroup:
            return _group(self._rows(*axes), backend)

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
        self.first_and_last_stage = _own_group(tuple(map(tuple, ends.tolist())), backend, "")
        self.host_data = _group(self._rows("dp", "fsdp"), "gloo")
        self.host_pp = _group(self._rows("pp"), "gloo")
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
        return TorchMesh.from_group(
            [self.fsdp_replicas, self.fsdp],
            self.device.type,
            mesh=torch.tensor(ranks).view(-1, self.fsdp.size()),
            mesh_dim_names=("replicate", "shard"),
        )


class LoneGroups(MeshGroups):
    """For a model that is built only to be looked at. Every group is this process alone, outside any job."""

    def __init__(self) -> None:
        self.mesh, self.device = DeviceMesh(), torch.device("meta")
        self._alone = dist.ProcessGroup(dist.HashStore(), 0, 1)

    def __getattr__(self, name: str) -> dist.ProcessGroup:
        return self._alone
