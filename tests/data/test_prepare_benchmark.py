from importlib.resources import files
from itertools import accumulate, pairwise

import pytest

from benchmarks import prepare
from tests.data.helpers import write_tokenizer

pytest.importorskip("trl")


def samples(packed, lengths, shift):
    """Each sample's ids, and the places of its labelled tokens."""
    for row in packed:
        for start, end in pairwise([0, *accumulate(row[lengths])]):
            places = [place for place, label in enumerate(row["labels"][start:end], shift) if label != -100]
            yield row["input_ids"][start:end], places


def test_both_contenders_do_the_same_work(tmp_path, monkeypatch):
    monkeypatch.setattr(prepare, "CORES", None)
    source = (files("trl") / "chat_templates/smollm2.jinja").read_text("utf-8")
    model, file = str(write_tokenizer(tmp_path / "model", source, eos="<|im_end|>")), tmp_path / "chats.jsonl"
    prepare.write_chats([{"question": "Why?", "answer": "So. " * n + "End"} for n in range(7)], 30, file)
    ours = sorted(samples(prepare.ours(str(file), model)(), "length", shift=1))
    theirs = sorted(samples(prepare.trl(str(file), model)(), "seq_lengths", shift=0))
    # TRL also labels the newline after the stop token.
    assert len(ours) == 30 and [(ids, [*places, len(ids) - 1]) for ids, places in ours] == theirs
    result = {"contender": prepare.OURS, "chats": 30, **prepare.measure(prepare.OURS, str(file), model)}
    assert result["tokens"] == sum(len(ids) for ids, _ in ours)
    assert "|  3.00 |" in prepare.table([result | {"contender": "trl", "seconds": 3 * result["seconds"]}, result])
