"""The store through which a job's ranks find each other."""

import time
import uuid
from datetime import timedelta

import torch.distributed as dist

from twinkle_mcore.runtime import launcher

_ATTEMPT = "twinkle_mcore/attempt"


def fresh_store(timeout: timedelta) -> dist.Store:
    """torchrun keeps its store when it restarts the ranks, so each attempt needs keys of its own."""
    launcher.export_rendezvous()
    store, _, _ = next(dist.rendezvous("env://", launcher.rank(), launcher.world_size(), timeout=timeout))
    store.set_timeout(timeout)
    return dist.PrefixStore(_agree_on_attempt(store), store)


def _agree_on_attempt(store: dist.Store) -> str:
    """Nodes count their restarts differently. Here a rank asks until a first rank that is alive answers it."""
    own = uuid.uuid4().hex
    if launcher.is_master():
        store.set(_ATTEMPT, own)
        for rank in range(1, launcher.world_size()):
            store.set(store.get(f"{own}/asks/{rank}").decode(), own)
        return own
    while not store.check([own]):
        store.set(f"{store.get(_ATTEMPT).decode()}/asks/{launcher.rank()}", own)
        time.sleep(0.02)
    return store.get(own).decode()
