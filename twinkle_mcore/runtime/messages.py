"""Small Python values passed between the ranks of one job, errors included."""

import builtins
import functools
import pickle
from collections.abc import Callable, Sequence
from dataclasses import dataclass
from typing import Any

import numpy as np
import torch
import torch.distributed as dist

from twinkle_mcore.runtime import launcher

_SIZE_BYTES, _SHORT_BYTES = 8, 248


@dataclass(frozen=True)
class Failure:
    """An exception in a form that any rank can raise."""

    rank: int
    builtin_type: str
    message: str

    @classmethod
    def of(cls, error: Exception) -> "Failure":
        kinds = (kind for kind in type(error).__mro__ if kind.__module__ == "builtins")
        name = next(kind.__name__ for kind in kinds if not kind.__name__.startswith("Unicode"))
        return cls(launcher.rank(), name, str(error))

    def exception(self) -> Exception:
        return getattr(builtins, self.builtin_type)(f"On rank {self.rank}: {self.message}")


def gather_values[T](value: T, group: dist.ProcessGroup) -> list[T]:
    if group.size() == 1:
        return [value]
    return [pickle.loads(payload) for payload in _gather_bytes(pickle.dumps(value), group)]


def _gather_bytes(payload: bytes, group: dist.ProcessGroup) -> list[bytes]:
    """A short payload travels with its size. `all_gather_object` takes two rounds, and tensors for each rank."""
    rows = _gather_rows(len(payload).to_bytes(_SIZE_BYTES, "little") + payload, _SIZE_BYTES + _SHORT_BYTES, group)
    sizes, rows = rows[:, :_SIZE_BYTES].copy().view("<i8").ravel().tolist(), rows[:, _SIZE_BYTES:]
    if max(sizes) > _SHORT_BYTES:
        rows = _gather_rows(payload, max(sizes), group)
    return [row[:size].tobytes() for row, size in zip(rows, sizes, strict=True)]


def _gather_rows(own: bytes, width: int, group: dist.ProcessGroup) -> np.ndarray:
    """Each rank's bytes, cut or padded to `width`."""
    sent = torch.frombuffer(bytearray(own[:width].ljust(width, b"\0")), dtype=torch.uint8)
    rows = sent.new_empty(group.size() * width)
    gather = getattr(dist, "all_gather_single", dist.all_gather_into_tensor)  # newer torch warns about the old name
    gather(rows, sent, group=group)
    return rows.numpy().reshape(-1, width)


def _gather_reports(report: Any, group: dist.ProcessGroup) -> list[Any]:
    """Most ranks say the same as others, which is unpickled once."""
    if group.size() == 1:
        return [report]
    return list(map(functools.cache(pickle.loads), _gather_bytes(pickle.dumps(report), group)))


def value_from[T](source: int, value: T, group: dist.ProcessGroup) -> T:
    holder = [value]
    if group.size() > 1:
        dist.broadcast_object_list(holder, group=group, group_src=source)
    return holder[0]


def exchange_values[T](outgoing: Sequence[T], group: dist.ProcessGroup) -> list[T]:
    """Send `outgoing[i]` to rank i of the group, and return what each rank sent here."""
    payloads = [pickle.dumps(value) for value in outgoing]
    sent_sizes = torch.tensor([len(payload) for payload in payloads])
    sizes = torch.empty_like(sent_sizes)
    dist.all_to_all_single(sizes, sent_sizes, group=group)
    received = torch.empty(int(sizes.sum()), dtype=torch.uint8)
    sent = torch.frombuffer(bytearray().join(payloads), dtype=torch.uint8)
    dist.all_to_all_single(received, sent, sizes.tolist(), sent_sizes.tolist(), group=group)
    return [pickle.loads(payload.numpy().tobytes()) for payload in received.split(sizes.tolist())]


def together[T](action: str, group: dist.ProcessGroup, work: Callable[[], T]) -> T:
    """Run `work` on every rank. If it fails on one, it raises on all; so it must not fail between collectives."""
    return together_sharing(action, group, work, lambda result: None)[0]


def together_sharing[T, S](
    action: str, group: dist.ProcessGroup, work: Callable[[], T], summary: Callable[[T], S]
) -> tuple[T, list[S]]:
    """Like `together`, and also returns every rank's summary of its own result. Equal ones may be one object."""
    try:
        result = work()
        shared = summary(result)
    except Exception as error:
        _gather_reports((action, Failure.of(error), None), group)
        raise
    reports = _gather_reports((action, None, shared), group)
    for rank, (other_action, failure, _) in enumerate(reports):
        if failure is not None:
            raise failure.exception()
        if other_action != action:
            raise RuntimeError(
                f"Rank {launcher.rank()} is in {action} while rank {rank} is in {other_action}. "
                "Every rank must make the same model calls in the same order."
            )
    return result, [report[2] for report in reports]
