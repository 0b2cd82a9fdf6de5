"""`twinkle-mcore plan`."""

import re

import pytest
from transformers import AutoConfig

from tests.cli.helpers import refusal, run
from twinkle_mcore.cli.app import app

JOB = ["--gpus", 8, "--gpu-memory", 80, "--seq-len", 4096]


@pytest.fixture(scope="module")
def folder(tmp_path_factory):
    """Only a config, with the sizes of Qwen3-30B-A3B."""
    folder = tmp_path_factory.mktemp("config")
    sizes = {"hidden_size": 2048, "num_hidden_layers": 48, "num_attention_heads": 32, "head_dim": 128}
    experts = {"num_experts": 128, "num_experts_per_tok": 8, "moe_intermediate_size": 768}
    AutoConfig.for_model("qwen3_moe", vocab_size=151936, num_key_value_heads=4, **sizes, **experts).save_pretrained(
        folder
    )
    return folder


def test_it_ranks_meshes_that_fit_and_that_train_accepts(folder, capsys, monkeypatch):
    run("plan", "--model", folder, *JOB, "--top", 99, "--lora-targets", "q_proj", "v_proj")
    head, table = capsys.readouterr().out.split("\n\n")
    assert re.search(r"30,532,\d+,\d+ weights, 3,353,\d+,\d+ of them active", head)
    rows = [re.split(r"\s\s+", line.strip()) for line in table.splitlines()[1:]]
    times = [float(row[6].removesuffix("x")) for row in rows]
    assert times == sorted(times) and times[0] == 1 and len(rows) > 10
    monkeypatch.setenv("WORLD_SIZE", "8")
    for total, weights, *_, mesh, flags in rows:
        assert 7 < float(weights) < float(total) <= 67
        words = ["train", "--model", "m", "--data", "d", "--output", "o", *flags.replace("(none)", "").split()]
        (settings,) = app.parse_args(words, exit_on_error=False)[1].arguments.values()
        assert str(settings.parallel.mesh()) == mesh


def test_when_nothing_fits_it_names_the_smallest_and_a_remedy_that_works(folder, capsys):
    flags = ["plan", "--model", folder, "--gpus", 8, "--gpu-memory", 48, "--seq-len", 4096, "--full"]
    assert re.search("No mesh fits.*needs .* GiB.*--offload-optimizer", refusal(capsys, *flags))
    run(*flags, "--offload-optimizer")
    assert "meshes fit" in capsys.readouterr().out


@pytest.mark.parametrize(("name", "value"), [("--gpus", 0), ("--gpus", 10**6), ("--gpu-memory", "nan"), ("--top", 0)])
def test_bad_flags(name, value, folder, capsys):
    flags = dict(zip(JOB[::2], JOB[1::2], strict=True)) | {name: value}
    assert name in refusal(capsys, "plan", "--model", folder, *(word for pair in flags.items() for word in pair))
