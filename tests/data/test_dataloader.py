import random
from itertools import islice

import numpy as np
import pytest
import torch
from hypothesis import assume, given, settings
from hypothesis import strategies as st

from tests.data.helpers import Rank, run
from twinkle_mcore.dataloader import DataLoader
from twinkle_mcore.dataset import Dataset, DatasetMeta


def test_batches_are_lists_with_keys_that_repeat_row_by_row():
    loader = DataLoader(lambda: Dataset(DatasetMeta(data=[{"a": 0}, {"a": 1, "b": 1}, {"a": 2}])), batch_size=2)
    first, last = loader
    assert (len(loader), first.keys(), last) == (2, ["a", "b"], [{"a": 2}])
    assert [row["a"] for row in first * 2] == [row["a"] for row in 2 * first] == [0, 0, 1, 1]
    first *= 2
    assert [row["a"] for row in first] == [0, 0, 1, 1]


def test_a_short_last_batch_is_dropped_and_logged_or_leaves_a_rank_empty(log):
    assert list(DataLoader(range(5), batch_size=4, device_mesh=Rank(1, 2))) == [[2, 3]]
    assert log == ["Each epoch drops its last 1 rows, fewer than 2."]
    shares = [list(DataLoader(range(5), batch_size=4, min_batch_size=1, device_mesh=Rank(r, 2))) for r in (0, 1)]
    assert shares == [[[0, 1], [4]], [[2, 3], []]]
    assert list(DataLoader(range(7), batch_size=4, drop_last=True)) == [[0, 1, 2, 3]]


@settings(derandomize=True, max_examples=50, deadline=None, database=None)
@given(rows=st.integers(1, 30), ranks=st.integers(1, 4), per_rank=st.integers(1, 3), seed=st.integers(0, 2**40))
def test_the_shares_of_any_mesh_make_up_the_batches_of_one_process(rows, ranks, per_rank, seed):
    options = {"batch_size": ranks * per_rank, "min_batch_size": 1, "shuffle": True, "seed": seed}
    whole = run(DataLoader(range(rows), **options), 2)
    runs = [run(DataLoader(range(rows), device_mesh=Rank(rank, ranks), **options), 2) for rank in range(ranks)]
    for (batch, state), *shares in zip(whole, *runs, strict=True):
        assert [row for share, _ in shares for row in share] == batch
        assert all(share_state == state for _, share_state in shares)
    assert sorted(row for batch, _ in whole for row in batch) == sorted([*range(rows)] * 2)
    assert whole[-1][1] == {"consumed_train_samples": 2 * rows}


@settings(derandomize=True, max_examples=50, deadline=None, database=None)
@given(rows=st.integers(1, 12), batch_size=st.integers(1, 5), smallest=st.integers(1, 5), shuffle=st.booleans())
def test_resuming_after_any_batch_continues_the_unbroken_run(rows, batch_size, smallest, shuffle):
    assume(smallest <= min(rows, batch_size))
    options = {"batch_size": batch_size, "min_batch_size": smallest, "shuffle": shuffle}
    loader = DataLoader(range(rows), **options)
    unbroken = run(loader, 3)
    assert (len(unbroken), loader.epoch) == (3 * len(loader), 3)
    for done, (_, state) in enumerate(unbroken, 1):
        assert state["consumed_train_samples"] == sum(len(batch) for batch, _ in unbroken[:done])
        resumed = DataLoader(range(rows), **options)
        resumed.resume_from_checkpoint(**state)
        assert run(resumed, 3) == unbroken[done:]


@pytest.mark.filterwarnings("ignore:.*fork.*", "ignore:This DataLoader will create")
@pytest.mark.parametrize("persistent", [False, True])
def test_prefetched_batches_are_not_counted(persistent):
    options = {"batch_size": 2, "min_batch_size": 1, "shuffle": True, "device_mesh": Rank(1, 2)}
    workers = {"num_workers": 2, "persistent_workers": persistent}
    dataset = Dataset(DatasetMeta(data={"n": list(range(11))}))
    loader = DataLoader(dataset, **options, **workers)
    assert len(list(islice(loader, 2))) == 2
    assert loader.get_state() == {"consumed_train_samples": 4}
    resumed = DataLoader(dataset, **options, **workers)
    resumed.skip_consumed_samples(4)
    assert run(resumed, 2) == run(DataLoader(dataset, **options), 2)[2:]


def test_an_unfinished_pass_starts_again_where_it_began():
    loader = DataLoader(range(6), batch_size=2)
    loader.resume_from_checkpoint(2)
    assert next(iter(loader)) == [2, 3]
    assert (list(loader), list(loader)) == ([[2, 3], [4, 5]], [[0, 1], [2, 3], [4, 5]])


def test_each_seed_and_epoch_has_its_own_order_and_no_global_generator_moves():
    def states():
        return random.getstate(), np.random.get_state()[1].tolist(), torch.get_rng_state().tolist()

    before = states()
    runs = [run(DataLoader(range(20), batch_size=20, shuffle=True, seed=seed), 3) for seed in (1, 2)]
    assert len({tuple(batch) for batches in runs for batch, _ in batches}) == 6
    assert states() == before


@pytest.mark.parametrize(
    ("options", "kind", "message"),
    [
        ({"batch_size": 0}, ValueError, "batch_size must be"),
        ({"batch_size": 3, "device_mesh": Rank(0, 2)}, ValueError, "multiple of the 2 data ranks"),
        ({"batch_size": 2, "min_batch_size": 3}, ValueError, "more than batch_size"),
        ({"batch_size": 8, "min_batch_size": 6}, ValueError, "has 5 rows, fewer than"),
        ({"batch_size": 2, "sampler": [0]}, TypeError, "does not take sampler"),
        ({"batch_size": 2, "shufle": True}, TypeError, "shufle"),
    ],
)
def test_bad_options(options, kind, message):
    with pytest.raises(kind, match=message):
        DataLoader(range(5), **options)
