"""One rank of a group. It is in local mode, and keeps the objects that the driver has placed on the group."""

import contextlib
import gc
import importlib
import ipaddress
import os
import pickle
import socket
import traceback
from collections.abc import Callable, Mapping, Sequence
from typing import Any

import ray
import torch
import torch.distributed as dist
from ray import cloudpickle

from twinkle_mcore.runtime import launcher, session
from twinkle_mcore.runtime.log import get_logger
from twinkle_mcore.runtime.messages import Failure

OBJECTS: dict[str, Any] = {}
_stores: list[dist.Store] = []


class Worker:
    def run(self, task: bytes, folder: str, dropped: Sequence[str], *parcels: bytes) -> tuple[bytes | None, bytes]:
        """The error and the result, apart, so that a result can go to other workers without passing the driver."""
        try:
            with contextlib.suppress(OSError):  # another node may not have the driver's folder
                os.chdir(folder)
            drop(dropped)
            function, arguments = pickle.loads(task)
            return None, cloudpickle.dumps(function(*arguments, *map(pickle.loads, parcels)))
        except Exception as error:
            return cloudpickle.dumps((_portable(error), traceback.format_exc())), b""


def _portable(error: Exception) -> Exception:
    """Some exceptions cannot be pickled, or come back with another message."""
    with contextlib.suppress(Exception):
        if str(pickle.loads(cloudpickle.dumps(error))) == str(error):
            return error
    failure = Failure.of(error)
    return Failure(failure.rank, failure.builtin_type, f"{type(error).__name__}: {error}").exception()


def open_store(rank: int) -> tuple[str, int] | None:
    """The first rank's meeting place. Left to itself, torch would listen on every interface."""
    if rank:
        return None
    host = ray.util.get_node_ip_address()
    listener = socket.create_server((host, 0), family=socket.AF_INET6 if ":" in host else socket.AF_INET)
    port = listener.getsockname()[1]
    _stores.append(dist.TCPStore(host, port, is_master=True, master_listen_fd=listener.detach()))
    return host, port


def join(rank: int, group: session.DeviceGroup, store: tuple[str, int], threads: int, settings: Mapping) -> None:
    host, port = store
    # Ray shows each worker only its own device.
    os.environ.update(RANK=str(rank), LOCAL_RANK="0", WORLD_SIZE=str(group.size))
    os.environ.update(MASTER_ADDR=host, MASTER_PORT=str(port), TORCHELASTIC_USE_AGENT_STORE="True")
    if ipaddress.ip_address(host).is_loopback:
        loopback = next(name for _, name in socket.if_nameindex() if name in ("lo", "lo0"))
        os.environ.update(GLOO_SOCKET_IFNAME=loopback, NCCL_SOCKET_IFNAME=loopback)
    if rank:
        get_logger(log_level="ERROR")
    torch.set_num_threads(threads)
    session.initialize(groups=[session.DeviceGroup(group.name, group.size, group.device_type)], **settings)
    importlib.import_module("twinkle_mcore.sampler")  # now, while the other groups do the same


def create(key: str, factory: Callable[..., Any], *arguments: Any) -> None:
    OBJECTS[key] = factory(*arguments)


def find(key: str) -> Any:
    return OBJECTS[key]


def drop(keys: Sequence[str] | None = None) -> None:
    """By default everything. A save in the background is finished first."""
    keys = list(OBJECTS) if keys is None else keys
    for key in keys:
        getattr(OBJECTS.pop(key, None), "wait_for_save", lambda: None)()
    if keys:
        gc.collect()


def call(target: Any, method: str, arguments: Sequence[Any], keywords: Mapping[str, Any]) -> Any:
    result = getattr(target, method)(*arguments, **keywords)
    return result if launcher.is_master() else None
