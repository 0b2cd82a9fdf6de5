import json
import os
import re
import runpy
import sys
from itertools import accumulate, islice, pairwise
from pathlib import Path
from types import SimpleNamespace

import numpy as np
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

from tests.data.helpers import chat, encoded
from twinkle_kernels.binning import pack_bins
from twinkle_mcore.dataset import DatasetMeta, IterablePackingDataset, PackingDataset
from twinkle_mcore.dataset.bins import fill_bins
from twinkle_mcore.template import Template

ROWS = [{**chat("q", "a" * (n * 7 % 40)), "id": n} for n in range(50)]
TOKEN_FIELDS = ("input_ids", "labels", "attention_mask", "position_ids", "completion_mask")


def unpacked(row):
    for place, (start, end) in enumerate(pairwise([0, *accumulate(row["length"])])):
        yield {name: value[start:end] if name in TOKEN_FIELDS else value[place] for name, value in row.items()}


@settings(derandomize=True, max_examples=200, deadline=None, database=None)
@given(st.lists(st.integers(1, 60), min_size=1, max_size=80), st.integers(60, 200))
def test_every_sample_is_in_one_bin_that_it_fits(lengths, capacity):
    bins = fill_bins(lengths, capacity)
    assert sorted(index for members in bins for index in members) == list(range(len(lengths)))
    assert max(sum(lengths[index] for index in members) for members in bins) <= capacity
    assert len(bins) <= len(pack_bins(lengths, capacity))


def test_bins_are_over_99_percent_full_when_no_sample_is_tiny():
    lengths = (100 + np.random.RandomState(0).gamma(2.5, 46, 5000)).astype(int).tolist()  # shaped like GSM8K's
    assert sum(lengths) / (2048 * len(fill_bins(lengths, 2048))) > 0.99


@pytest.mark.parametrize("kind", [PackingDataset, IterablePackingDataset])
def test_packed_rows_hold_every_sample_whole_and_once(chatml_folder, kind):
    template = Template(chatml_folder, max_length=128)
    dataset = encoded(template, *ROWS, kind=kind)
    dataset.pack_dataset()
    rows = list(dataset)
    assert all(len(row["input_ids"]) <= 128 for row in rows) and len(rows) < len(ROWS) / 2
    samples = sorted((sample for row in rows for sample in unpacked(row)), key=lambda sample: sample["id"])
    assert samples == template.batch_encode(ROWS)
    with pytest.raises(ValueError, match="already packed"):
        dataset.pack_dataset()


def test_a_cyclic_stream_goes_on_and_loses_nothing_between_intervals(chatml_folder):
    dataset = IterablePackingDataset(DatasetMeta(data=ROWS), packing_interval=7, cyclic=True)
    dataset.set_template("Template", model_id=chatml_folder, max_length=128)
    dataset.encode()
    dataset.pack_dataset()
    assert min(np.bincount([n for row in islice(dataset, 60) for n in row["id"]], minlength=50)) >= 2


def test_what_cannot_be_packed_is_named(chatml_folder):
    with pytest.raises(ValueError, match=r"call encode\(\) first"):
        PackingDataset(DatasetMeta(data=ROWS)).pack_dataset()
    unlimited = Template(chatml_folder, max_length=None)
    with pytest.raises(ValueError, match=r"data, row 2: \d+ tokens do not fit in a row of 2048"):
        encoded(unlimited, ROWS[0], chat("q", "a" * 2048), kind=PackingDataset).pack_dataset()


def test_our_example(chatml_folder, monkeypatch, capsys):
    monkeypatch.setattr(sys, "argv", ["packing.py", str(chatml_folder)])
    chats = runpy.run_path(str(Path(__file__).parents[2] / "examples/packing.py"))["chats"]
    printed = re.findall(r"step \d+: (\d+) samples", capsys.readouterr().out)
    assert sum(map(int, printed)) == sum(len(row["length"]) for row in chats) >= 64 > len(chats)


def test_the_published_program(chatml_folder, tmp_path, monkeypatch, new_process, capsys):
    """Only the package's name is changed. Its `ms://` ids go to a stand-in for ModelScope's client."""
    if not (pages := os.environ.get("TWINKLE_EXAMPLES")):
        pytest.skip("set TWINKLE_EXAMPLES to a folder with Twinkle's quickstart.txt")
    page = Path(pages, "quickstart.txt").read_text("utf-8").partition("\nUsing Only Partial Components\n")[2]
    program = re.search(r"^from .*?^    break$", page, re.MULTILINE | re.DOTALL)[0]
    rows = [{"query": f"Who are you, number {n}?", "response": "I am {{NAME}}, by {{AUTHOR}}."} for n in range(60)]
    (tmp_path / "self_cognition.jsonl").write_text("\n".join(map(json.dumps, rows)))
    repositories = {("swift/self-cognition", "dataset"): tmp_path, ("Qwen/Qwen3.5-4B", "model"): chatml_folder}
    client = SimpleNamespace(snapshot_download=lambda name, repo_type="model", **_: repositories[name, repo_type])
    monkeypatch.setitem(sys.modules, "modelscope", client)
    names = {}
    exec(re.sub(r"\btwinkle\b", "twinkle_mcore", program), names)
    assert re.search("'input_ids'.*'position_ids'", capsys.readouterr().out) and len(names["data"]) == 8
    assert max(names["dataset"].lengths()) <= 512
    answers = [names["dataset"].template.decode(row["labels"]) for row in names["dataset"]]
    assert "".join(answers) == "I am Twinkle Model, by ModelScope Community.<|im_end|>" * 60
