"""Decide which rank runs each sample, and in which micro-batch. Every rank works out the same plan."""

from collections.abc import Sequence
from dataclasses import dataclass

from twinkle_kernels.binning import balance_bins, pack_bins
from twinkle_mcore.runtime.mesh import DeviceMesh

# Samples stay where they are unless moving them shortens the busiest rank's work by more than this.
_WORTH_MOVING = 0.03


@dataclass(frozen=True)
class Plan:
    """Samples are numbered across the data ranks, in rank order."""

    counts: list[int]  # how many samples each data rank passed
    assigned: list[list[int]]  # the samples that each data rank runs
    micro_batches: list[list[int]]  # this rank's, as places in its `assigned`; an empty one is all filler
    most_tokens: int  # in any rank's micro-batch


def plan_call(lengths_by_rank: Sequence[Sequence[int]], mesh: DeviceMesh, budget: int, max_samples: int | None) -> Plan:
    lengths = [length for own in lengths_by_rank for length in own]
    assigned = _assign_to_ranks(lengths_by_rank, lengths)
    shares = [[lengths[sample] for sample in share] for share in assigned]
    tight = [pack_bins(share, budget, max_samples) for share in shares]
    count = _micro_batch_count(max(map(len, tight)), max(map(len, shares)), mesh)
    bins = [_spread(share, own, count, budget, max_samples) for share, own in zip(shares, tight, strict=True)]
    most = max(_heaviest(own, share) for own, share in zip(bins, shares, strict=True))
    return Plan([len(own) for own in lengths_by_rank], assigned, bins[mesh.data_rank], most)


def _heaviest(bins: Sequence[Sequence[int]], lengths: Sequence[int]) -> int:
    return max((sum(lengths[item] for item in items) for items in bins), default=0)


def _assign_to_ranks(lengths_by_rank: Sequence[Sequence[int]], lengths: list[int]) -> list[list[int]]:
    numbers = iter(range(len(lengths)))
    as_passed = [[next(numbers) for _ in own] for own in lengths_by_rank]
    balanced = balance_bins(lengths, len(as_passed))
    if _heaviest(balanced, lengths) >= (1 - _WORTH_MOVING) * _heaviest(as_passed, lengths):
        return as_passed
    return balanced


def _micro_batch_count(needed: int, most_samples: int, mesh: DeviceMesh) -> int:
    """The same on every data rank, as FSDP communicates in each micro-batch."""
    stages = mesh.pp_world_size
    count = max(needed, 1)
    if stages > 1:
        count = max(count, min(most_samples, 2 * stages))  # keeps the pipeline mostly full
    if mesh.vpp_size > 1:
        count = -(-count // stages) * stages  # the interleaved schedule runs whole rounds
    return count


def _spread(
    lengths: list[int], tight: list[list[int]], count: int, budget: int, max_samples: int | None
) -> list[list[int]]:
    """Even micro-batches if they fit the budget; otherwise the tight packing, which always does."""
    even = balance_bins(lengths, count, max_samples)
    if _heaviest([items for items in even if len(items) > 1], lengths) <= budget:
        return even
    return tight + [[] for _ in range(count - len(tight))]
