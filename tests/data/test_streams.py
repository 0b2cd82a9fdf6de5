"""Datasets that work as they are read, and the loader over a stream."""

from itertools import count, islice

import pytest
from hypothesis import assume, given, settings
from hypothesis import strategies as st

from tests.data.helpers import Rank, chat, encoded, run
from twinkle_mcore.dataloader import DataLoader
from twinkle_mcore.dataset import DatasetMeta, IterableDataset, LazyDataset
from twinkle_mcore.template import Template

ROWS = [{"question": f"q{n}", "answer": "a" * n} for n in range(5)]


def stream(numbers, **options):
    return IterableDataset(DatasetMeta(data=lambda: ({"n": n} for n in numbers), **options))


@pytest.mark.parametrize("kind", [LazyDataset, IterableDataset])
def test_rows_equal_the_eager_ones_in_every_pass(chatml, kind):
    dataset = encoded(chatml, *ROWS, kind=kind)
    assert list(dataset) == list(dataset) == list(encoded(chatml, *ROWS))


def test_a_lazy_row_is_not_touched_until_it_is_read(chatml, chatml_folder):
    dataset = encoded(chatml, chat("q", "a"), {"question": "q"}, kind=LazyDataset)
    assert (len(dataset), dataset[0]) == (2, chatml.encode(chat("q", "a")))
    with pytest.raises(ValueError, match="data, row 2: The row has 'question' but no 'answer'"):
        dataset[1]
    with pytest.raises(ValueError, match="cannot take truncation_strategy='delete'"):
        encoded(Template(chatml_folder, truncation_strategy="delete"), *ROWS, kind=LazyDataset)


def test_an_endless_source_is_mapped_filtered_and_mixed(log):
    dataset = stream(count())
    dataset.filter(lambda row: row["n"] % 2)
    dataset.add_dataset(DatasetMeta(data=[{"n": 0}]))
    dataset.map(lambda columns: {"n": [n * 10 for n in columns["n"]]})
    dataset.mix_dataset()
    assert [row["n"] for row in islice(dataset, 4)] == [10, 0, 30, 50]
    assert log[0] == "filter() dropped 128 of the first 256 rows of data."
    assert [row["n"] for row in stream(count(), data_slice=range(1, 6, 2))] == [1, 3, 5]


def test_a_streamed_file_names_its_bad_line_through_the_loader(tmp_path, chatml, log):
    (tmp_path / "a.csv").write_text("question,answer\nq,a\n,a\n")
    strict, lenient = (IterableDataset(DatasetMeta(tmp_path / "a.csv")) for _ in range(2))
    for dataset in (strict, lenient):
        dataset.set_template(chatml)
        dataset.encode(skip_bad_rows=dataset is lenient)
    with pytest.raises(ValueError, match=r"a\.csv, line 3: .*'question' is missing"):
        list(DataLoader(strict, batch_size=1))
    assert len(list(lenient)) == 1 and log[0].startswith("Dropped 1 of 2 rows")


@settings(derandomize=True, max_examples=40, deadline=None, database=None)
@given(rows=st.integers(1, 12), batch_size=st.integers(1, 5), smallest=st.integers(1, 5), shuffle=st.booleans())
def test_resuming_a_stream_after_any_batch_continues_the_unbroken_run(rows, batch_size, smallest, shuffle):
    assume(smallest <= min(rows, batch_size))
    options = {"batch_size": batch_size, "min_batch_size": smallest, "shuffle": shuffle, "shuffle_buffer": 4}
    unbroken = run(DataLoader(stream(range(rows)), **options), 3)
    indexed = run(DataLoader(list(stream(range(rows))), **options), 3)
    assert [state for _, state in unbroken] == [state for _, state in indexed]
    assert shuffle or unbroken == indexed
    for done, (_, state) in enumerate(unbroken, 1):
        resumed = DataLoader(stream(range(rows)), **options)
        resumed.resume_from_checkpoint(**state)
        assert run(resumed, 3) == unbroken[done:]


def test_the_ranks_share_out_a_shuffled_stream():
    options = {"batch_size": 4, "min_batch_size": 1, "shuffle": True, "shuffle_buffer": 5}
    ranks = [DataLoader(stream(range(13)), device_mesh=Rank(rank, 2), **options) for rank in range(2)]
    seen = [row["n"] for first, second in zip(*ranks, strict=True) for row in first + second]
    assert sorted(seen) == list(range(13)) != seen
    assert seen == [row["n"] for batch in DataLoader(stream(range(13)), **options) for row in batch]
    with pytest.raises(TypeError, match="has no length"):
        len(ranks[0])
