"""Encoding in several processes, once per node."""

import multiprocessing
from unittest.mock import Mock

import pytest

from tests.data.helpers import CHATML, chat, encoded, write_tokenizer
from twinkle_mcore.dataset import cache, table
from twinkle_mcore.dataset import encoded as encoding
from twinkle_mcore.template import Template

pytestmark = pytest.mark.filterwarnings("ignore:.*fork.*")

ROWS = [chat(f"q{n}", "a" * (n + 1)) for n in range(30)]


@pytest.fixture(autouse=True)
def batches(monkeypatch):
    """Records the batches that this process encodes, which have 4 rows."""
    for module in (table, encoding):
        monkeypatch.setattr(module, "BATCH_ROWS", 4)
    monkeypatch.setattr(encoding, "worker_count", lambda items: 1)
    monkeypatch.setattr(encoding, "_encode_range", Mock(wraps=encoding._encode_range))
    return encoding._encode_range


def test_a_second_run_reads_the_same_rows_and_counts_from_the_cache(chatml_folder, batches, log):
    template = Template(chatml_folder, max_length=40, truncation_strategy="split")
    first, second = (list(encoded(template, *ROWS, {}, skip_bad_rows=True)) for _ in range(2))
    assert batches.call_count == 8
    assert log[: len(log) // 2] == log[len(log) // 2 :] and "data, row 31" in log[0] and "were split" in log[1]
    assert first == second == template.batch_encode(ROWS)


def test_whatever_changes_the_tokens_misses_the_cache(chatml, chatml_folder, tmp_path):
    runs = [
        (chatml, ROWS),
        (chatml, [*ROWS[:-1], chat("q29", "edited")]),
        (chatml, ROWS[::-1]),
        (Template(chatml_folder, default_system="s"), ROWS),
        (Template(chatml_folder, each_turn=True), ROWS),
        (Template(chatml_folder, max_length=30, truncation_strategy="left"), ROWS),
        (Template(write_tokenizer(tmp_path / "other", "Chat:" + CHATML, eos="<|im_end|>")), ROWS),
    ]
    for template, rows in runs:
        assert list(encoded(template, *rows)) == template.batch_encode(rows)
    assert not any(sum(row["completion_mask"]) for row in encoded(chatml, *ROWS, add_generation_prompt=True))


def test_workers_keep_the_order_and_report_the_first_bad_row(chatml, batches, cache_folder):
    with pytest.raises(ValueError, match=r"^data, row 11: No chat found"):
        encoded(chatml, *ROWS[:10], {}, *ROWS, {}, num_proc=2)
    assert [file.suffix for file in cache_folder.iterdir()] in ([], [".lock"])
    assert list(encoded(chatml, *ROWS, num_proc=2)) == chatml.batch_encode(ROWS)
    assert not batches.called


def test_one_rank_of_a_node_encodes_for_all(chatml, batches):
    context = multiprocessing.get_context("fork")
    together, results = context.Barrier(3), context.Queue()

    def rank():
        together.wait()
        last = encoded(chatml, *ROWS)[-1]
        results.put((batches.call_count, last))

    ranks = [context.Process(target=rank) for _ in range(3)]
    for process in ranks:
        process.start()
    counts, rows = zip(*(results.get(timeout=120) for _ in ranks), strict=True)
    for process in ranks:
        process.join()
    assert sorted(counts) == [0, 0, 8] and list(rows) == [chatml.encode(ROWS[-1])] * 3


def test_whole_batches_may_be_dropped(chatml):
    assert list(encoded(chatml, *[{}] * 4, *ROWS[:4], *[{}] * 8, *ROWS[4:], skip_bad_rows=True)) == [
        chatml.encode(row) for row in ROWS
    ]


def test_a_damaged_entry_is_written_again(chatml, cache_folder):
    encoded(chatml, *ROWS)
    (entry,) = cache_folder.glob("*.arrow")
    whole = entry.read_bytes()
    entry.write_bytes(whole[: len(whole) // 2])
    assert list(encoded(chatml, *ROWS)) == chatml.batch_encode(ROWS)
    assert entry.stat().st_size == len(whole)


def test_without_a_usable_folder_encoding_goes_on_in_memory(chatml, cache_folder, log):
    cache_folder.parent.write_text("not a folder")
    assert list(encoded(chatml, *ROWS)) == chatml.batch_encode(ROWS)
    assert log[0].startswith("Encoding in memory")


def test_old_entries_make_room_and_stay_readable_for_who_has_them(chatml, cache_folder, monkeypatch):
    monkeypatch.setattr(cache, "MOST_BYTES", 1)
    old, new = encoded(chatml, *ROWS), encoded(chatml, *ROWS[1:])
    assert len(list(cache_folder.glob("*.arrow"))) == 1
    assert old[1:] == list(new)


def test_a_template_with_its_own_encode_is_called_and_not_cached(chatml_folder, cache_folder):
    class Tagging(Template):
        def encode(self, trajectory, add_generation_prompt=False):
            return {**super().encode(trajectory, add_generation_prompt), "tag": 1}

    assert [row["tag"] for row in encoded(Tagging(chatml_folder), *ROWS)] == [1] * 30
    assert not cache_folder.exists()
