"""Whole programs: `verify`, also under torchrun on two nodes, our example, and the published programs."""

import json
import os
import re
import runpy
import sys
import textwrap
from types import ModuleType

import pytest

from tests.support.commands import ROOT, output_of, start, succeed, torchrun
from tests.support.models import chat_model_folder, model_folder
from tests.support.ranks import Job, free_port, run_ranks
from twinkle_mcore.cli import main
from twinkle_mcore.engine.gradients import Gradients
from twinkle_mcore.verify import oracle


def test_verify_on_two_nodes(tmp_path):
    rendezvous = ["--nnodes", 2, "--nproc-per-node", 2, "--master-addr", "127.0.0.1", "--master-port", free_port()]
    command = ["-m", "twinkle_mcore", "verify", "--model", model_folder("qwen3"), "--tp", 2, "--sp", "--pp", 2]
    nodes = [torchrun(*rendezvous, "--node-rank", node, *command, cwd=tmp_path) for node in range(2)]
    first, _ = map(output_of, nodes)
    assert len(re.findall("^ok ", first, re.MULTILINE)) == 8 and "All checks passed" in first
    assert not list(tmp_path.iterdir())


@pytest.mark.parametrize("family", ["llama", "qwen2"])
def test_verify_alone(family, tmp_path):
    assert "All checks passed" in succeed(start("verify", "--model", model_folder(family), "--workdir", tmp_path))


def _verify_without_the_tp_sum(*arguments):
    Gradients._sum_partial_gradients = lambda *_: None
    main(arguments)


def test_verify_finds_a_wrong_gradient_and_names_the_tensor(tmp_path):
    arguments = ["verify", "--model", str(model_folder("qwen3")), "--tp", "2", "--workdir", str(tmp_path)]
    first, second = Job(2, _verify_without_the_tp_sum, *arguments).wait()
    assert first.status == second.status == 1
    assert re.search(r"FAILED full: fp32 log-probs and gradients.*\n.*[qk]_norm\.weight", first.output)


def test_our_example(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    monkeypatch.setattr(sys, "argv", ["finetune.py", str(chat_model_folder())])
    runpy.run_path(str(ROOT / "examples/finetune.py"))
    assert_trained(tmp_path / "output/persona", "qwen3", 28)


def assert_trained(adapter, family="qwen3_5", count=30):
    tensors = oracle.trained_tensors(oracle.load_reference(chat_model_folder(family), adapter))
    assert len(tensors) == count and all(tensor.any() for tensor in tensors.values())


def published(page, heading, last_line, folder, *, local_ids=True):
    """A program from Twinkle's documentation, with only the package name and perhaps the ids changed."""
    pages = os.environ.get("TWINKLE_EXAMPLES")
    if not pages:
        pytest.skip("set TWINKLE_EXAMPLES to a folder with Twinkle's quickstart.txt and cookbook.txt")
    with open(os.path.join(pages, page), encoding="utf-8") as file:
        section = file.read().partition(f"\n{heading}\n")[2]
    code = re.search(rf"^(from |device_mesh =).*?^{re.escape(last_line)}$", section, re.MULTILINE | re.DOTALL)[0]
    rows = [{"query": f"Who are you, number {n}?", "response": "I am {{NAME}}, by {{AUTHOR}}."} for n in range(60)]
    (folder / "rows.jsonl").write_text("\n".join(map(json.dumps, rows)))
    if local_ids:
        code = code.replace("ms://swift/self-cognition", "rows.jsonl")
        code = code.replace("ms://Qwen/Qwen3.5-4B", str(chat_model_folder("qwen3_5")))
    return re.sub(r"\btwinkle\b", "twinkle_mcore", code) + "\n"


def _execute_with_a_stand_in_for_modelscope(program, folder, model):
    repositories = {("swift/self-cognition", "dataset"): folder, ("Qwen/Qwen3.5-4B", "model"): model}
    sys.modules["modelscope"] = client = ModuleType("modelscope")
    client.snapshot_download = lambda name, repo_type="model", **_: repositories[name, repo_type]
    os.chdir(folder)
    exec(program, {"__name__": "__main__"})


def test_the_published_quick_start(tmp_path):
    program = published("quickstart.txt", "Single GPU Training", "    train()", tmp_path, local_ids=False)
    run_ranks(1, _execute_with_a_stand_in_for_modelscope, program, tmp_path, chat_model_folder("qwen3_5"))
    assert_trained(tmp_path / "output/last-checkpoint")


def completed(fragment, name):
    """The published fragments stop once they have a model."""
    ending = f"""
        model.add_adapter_to_model("default", {{"target_modules": "all-linear"}})
        for _ in range(2):
            model.forward_backward(inputs={{"input_ids": list(range(50)), "labels": list(range(1, 51))}})
            model.clip_grad_and_step()
        model.save({name!r})
    """
    return f"import twinkle_mcore\n{fragment}{textwrap.dedent(ending)}"


def test_the_published_fsdp_and_sequence_parallel_programs(tmp_path):
    first = published("cookbook.txt", "FSDP Training", "    train()", tmp_path)
    second = completed(published("cookbook.txt", "Sequence Parallelism", ")", tmp_path), "long")
    run_ranks(8, exec, f"import os\nos.chdir({str(tmp_path)!r})\n{first}{second}", {"__name__": "__main__"})
    assert_trained(tmp_path / "output/fsdp-checkpoint")
    assert_trained(tmp_path / "output/long")


def test_the_published_moe_program(tmp_path):
    model_id, base = "ms://Qwen/Qwen3-30B-A3B", model_folder("qwen3_moe")
    fragment = published("cookbook.txt", "MoE Training", f"model = TransformersModel(model_id='{model_id}')", tmp_path)
    run_ranks(4, exec, completed(fragment.replace(model_id, str(base)), str(tmp_path / "moe")), {})
    tensors = oracle.trained_tensors(oracle.load_reference(base, tmp_path / "moe"))
    assert any("experts" in name for name in tensors) and all(tensor.any() for tensor in tensors.values())
