"""`twinkle-mcore data preview`, and the data flags that it shares with the other commands."""

import json
import re

import pytest

from tests.data.helpers import chat, write_tokenizer
from twinkle_mcore.cli import main
from twinkle_mcore.cli.data_source import DataSettings, DataSource, load_encoded, load_encoded_split


def write_rows(path, rows):
    path.write_text("\n".join(map(json.dumps, rows)))
    return str(path)


@pytest.fixture
def preview(tmp_path, chatml_folder, capsys, monkeypatch):
    for variable in ("FORCE_COLOR", "NO_COLOR", "TTY_COMPATIBLE"):
        monkeypatch.delenv(variable, raising=False)

    def show(rows, *flags, model=chatml_folder):
        main(["data", "preview", write_rows(tmp_path / "a.jsonl", rows), "--model", str(model), *flags])
        return capsys.readouterr().out

    return show


def test_samples_lengths_and_packing(preview):
    rows = [{"problem": "q", "solution": "é" * n} for n in (1, 1, 1, 14, 50)]
    shown = preview(rows, "--columns", "problem=question,solution=answer", "--rows", "1", "--max-length", "51")
    text = "<s><|im_start|>user\nq<|im_end|>\n<|im_start|>assistant\n⟦é<|im_end|>⟧\n"
    assert f"a.jsonl, line 1: 25 tokens, 3 labelled\n{text}" in shown and "line 2" not in shown
    assert "5 samples, 249 tokens, 56% of them labelled" in shown
    bars = [tuple(map(int, bar)) for bar in re.findall(r"(\d+) to (\d+) +█* +(\d+)", shown)]
    assert all(count == sum(low <= n <= high for n in (25, 25, 25, 51, 123)) for low, high, count in bars)
    assert sum(count for _, _, count in bars) == 5
    assert "Packed: 3 rows of 51 tokens, 82.4% full" in shown and "they would be 61.8% full" in shown
    assert re.search(r"Training would stop: 1 samples are over --max-length 51.*a\.jsonl, line 5", shown)


def test_on_a_terminal_labels_are_coloured_and_the_data_stays_text(preview, monkeypatch):
    monkeypatch.setenv("FORCE_COLOR", "1")
    monkeypatch.setenv("TERM", "xterm")
    shown = preview([chat("[red]:smile:[/blue]\x1b[2J\r", "yes")])
    assert "\n[red]:smile:[/blue]\\x1b[2J\\r<|im_end|>" in shown
    assert re.findall("\x1b\\[1;32m(.*?)\x1b\\[0m", shown) == ["this text", "yes<|im_end|>"]


def test_a_stop_token_that_is_only_a_label_is_shown(preview, tmp_path):
    source = (
        "{% for m in messages %}{{ m.role }}:{{ m.content }}\n{% endfor %}{{ 'assistant:' * add_generation_prompt }}"
    )
    shown = preview([chat("q", "a", "q2", "a2")], model=write_tokenizer(tmp_path / "model", source))
    assert "user:q\nassistant:⟦a⟧⟦(then </s>)⟧\nuser:q2\nassistant:⟦a2⟧⟦(then </s>)⟧" in shown


@pytest.mark.parametrize(
    ("flags", "message"),
    [
        ([], "a.jsonl, line 2: The row has 'image', but only text"),
        (["--rows", "-1"], "--rows must be at least 0"),
        (["--max-length", "0"], "--max-length must be"),
        (["--columns", "problem"], "must look like problem=question"),
        (["--columns", "question=problem"], "your column's name comes first"),
        (["a.jsonl:0"], "must be a number above 0"),
    ],
)
def test_bad_input_is_one_line(preview, capsys, flags, message):
    with pytest.raises(SystemExit, match="1"):
        preview([chat("q", "a"), {**chat("q", "a"), "image": "cat.png"}], *flags)
    (line,) = capsys.readouterr().err.splitlines()
    assert line.startswith("error: ") and message in line


def test_a_weight_follows_the_source():
    parsed = [DataSource.parse(text) for text in ("a.jsonl:0.5", "hf://owner/name:2", "hf://owner/name")]
    assert parsed == [("a.jsonl", 0.5), ("hf://owner/name", 2), ("hf://owner/name", 1)]


@pytest.mark.parametrize(("held_out", "expected"), [(1, 1), (0.25, 3)])
def test_no_held_out_row_is_trained_on_through_a_weight_or_another_turn(tmp_path, chatml_folder, held_out, expected):
    rows = [{**chat("q", "a", "q", "b"), "id": n} for n in range(12)]
    sources = [write_rows(tmp_path / "a.jsonl", rows[:6]) + ":3", write_rows(tmp_path / "b.jsonl", rows[6:])]
    train, held = load_encoded_split(sources, DataSettings(each_turn=True), str(chatml_folder), held_out=held_out)
    trained, kept_back = ([row["id"] for row in side] for side in (train, held))
    assert len(kept_back) == len(held.lengths()) == 2 * expected
    assert [trained.count(n) for n in range(12)] == [0 if n in kept_back else 6 if n < 6 else 2 for n in range(12)]


def test_a_file_can_be_mixed_with_a_subset_of_another_source(tmp_path, chatml_folder):
    (tmp_path / "set").mkdir()
    for name in ("set/main", "set/other", "mine"):
        write_rows(tmp_path / f"{name}.jsonl", [chat("q", name)])
    sources = [str(tmp_path / "set"), str(tmp_path / "mine.jsonl")]
    dataset = load_encoded(sources, DataSettings(subset="main"), chatml_folder)
    assert [row["messages"][-1]["content"] for row in dataset] == ["set/main", "mine"]


def test_long_rows_that_training_would_skip_are_not_said_to_stop_it(preview):
    shown = preview([chat("q", "a"), chat("q", "a" * 200)], "--max-length", "100", "--skip-bad-rows")
    assert "1 samples" in shown and "would stop" not in shown
