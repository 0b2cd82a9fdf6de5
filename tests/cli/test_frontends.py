"""Other libraries' data pipelines feeding the model, as examples/ shows them."""

import importlib.resources
import importlib.util
import os
import runpy
import sys

import pytest
import torch

from tests.support.commands import ROOT
from tests.support.models import chat_model_folder
from tests.support.ranks import run_ranks
from twinkle_mcore.engine.samples import split_rows
from twinkle_mcore.model import MegatronModel
from twinkle_mcore.verify import oracle


def _run_example(name, model, folder):
    """Returns this rank's first batch, and the loss of that step."""
    import twinkle_mcore.model.megatron as facade

    calls, forward_backward = [], MegatronModel.forward_backward

    def recording(self, **call):
        calls.append((call["inputs"], forward_backward(self, **call)))
        return calls[-1][1]

    os.chdir(folder)
    facade.compute_dtype = lambda *_: torch.float32
    MegatronModel.forward_backward, sys.argv = recording, [name, str(model)]
    runpy.run_path(str(ROOT / "examples" / name))
    return split_rows(calls[0][0]), calls[0][1]["loss"]


def run_on_two_ranks(name, folder, saved):
    (first, loss), (second, _) = run_ranks(2, _run_example, name, chat_model_folder(), folder)
    tensors = oracle.trained_tensors(oracle.load_reference(chat_model_folder(), folder / "output" / saved))
    assert all(tensor.any() for tensor in tensors.values())
    rows = first + second
    assert len({tuple(map(int, row["input_ids"])) for row in rows}) == len(rows)
    return rows, loss


def test_a_plain_loop_with_a_hugging_face_collator(tmp_path):
    rows, loss = run_on_two_ranks("torch_loop.py", tmp_path, "torch-loop")
    assert not all(row["attention_mask"].all() for row in rows)
    reference, counts = oracle.load_reference(chat_model_folder()), [(row["labels"] >= 0).sum() for row in rows]
    losses = [reference(**{name: value[None] for name, value in row.items()}).loss.detach() for row in rows]
    assert loss == pytest.approx(float(sum(map(torch.mul, losses, counts)) / sum(counts)), rel=1e-4)


@pytest.mark.skipif(importlib.util.find_spec("twinkle") is None, reason="needs twinkle-kit; see docs/frontends.md")
def test_twinkle_kits_dataset_and_loader(tmp_path):
    rows, loss = run_on_two_ranks("twinkle_kit_data.py", tmp_path, "twinkle-kit")
    reference = oracle.load_reference(chat_model_folder())
    total = sum(oracle.row_logps(reference, row).sum().item() for row in rows)
    labels = sum(label >= 0 for row in rows for label in row["labels"])
    assert len(rows) == 8 and loss == pytest.approx(-total / labels, rel=1e-4)


def test_both_packages_are_marked_as_typed():
    for package in ("twinkle_mcore", "twinkle_kernels"):
        assert importlib.resources.files(package).joinpath("py.typed").is_file()
