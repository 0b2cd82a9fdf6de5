"""The store through which a job's ranks find each other."""

import time
import uuid
from datetime import timedelta

import torch.distributed as dist

from twinkle_mcore.runtime import launcher

_ATTEMPT = "twinkle_mcore/attempt"
_LONGEST_PAUSE = 0.5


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
    asked, pause = None, 0.01
    while not store.check([own]):
        if (attempt := store.get(_ATTEMPT).decode()) != asked:
            store.set(f"{attempt}/asks/{launcher.rank()}", own)
            asked, pause = attempt, 0.01
        time.sleep(pause)
        # All ranks wait here for the slowest to start, and one thread serves them.
        pause = min(1.5 * pause, _LONGEST_PAUSE)
    return store.get(own).decode()
