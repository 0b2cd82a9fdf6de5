"""Small Python values passed between the ranks of one job, errors included."""

import builtins
import pickle
from collections.abc import Callable, Sequence
from dataclasses import dataclass
from typing import Any

import torch
import torch.distributed as dist

from twinkle_mcore.runtime import launcher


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
    values: list[Any] = [None] * group.size()
    dist.all_gather_object(values, value, group=group)
    return values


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
    """Like `together`, and also returns every rank's summary of its own result."""
    try:
        result = work()
        shared = summary(result)
    except Exception as error:
        gather_values((action, Failure.of(error), None), group)
        raise
    reports: list[Any] = gather_values((action, None, shared), group)
    for rank, (other_action, failure, _) in enumerate(reports):
        if failure is not None:
            raise failure.exception()
        if other_action != action:
            raise RuntimeError(
                f"Rank {launcher.rank()} is in {action} while rank {rank} is in {other_action}. "
                "Every rank must make the same model calls in the same order."
            )
    return result, [report[2] for report in reports]
