"""vLLMSampler against a double of vLLM, and without vLLM."""

import sys

import pytest
import torch

from tests.sampler import vllm_double
from tests.sampler.helpers import FP32, prompts, ratio_error, sequences, tokens, train_on
from tests.support.models import adapter_folder, assert_same_tensors, build, chat_model_folder, model_folder
from twinkle_mcore.checkpoint_engine import CheckpointEngineManager
from twinkle_mcore.runtime.log import get_logger
from twinkle_mcore.sampler import TorchSampler, base, samplers, vLLMSampler

pytestmark = pytest.mark.filterwarnings("ignore::UserWarning")

ROWS, PARAMS = prompts(7, 12), {"max_tokens": 3, "temperature": 0.7, "num_samples": 2, "seed": 0}


@pytest.mark.parametrize(
    ("family", "lora", "reloads"),
    [("qwen3", None, 1), ("qwen3", {}, 0), ("llama", {"modules_to_save": ["lm_head"]}, 2), ("mixtral", {}, 2)],
    ids=["full", "adapter alone", "whole modules are merged", "experts are merged"],
)
def test_it_follows_the_trainer_and_sends_as_little_as_it_can(family, lora, reloads, monkeypatch):
    vllm_double.install(monkeypatch)
    folder = model_folder(family)
    model, sampler = build(folder, None if lora is None else adapter_folder(folder, **lora)), vLLMSampler(folder)
    before = sampler.sample(ROWS, PARAMS)
    assert ratio_error(model, before) < 1e-3 and len(set(map(tuple, tokens(before)))) == 4
    sampler.sleep()
    llm = sampler._engine.llm
    assert llm.asleep
    train_on(model, before)
    assert ratio_error(model, sampler.sample(ROWS, PARAMS)) < 1e-3 < ratio_error(model, before)
    assert llm.reloads == reloads and len(llm.loras) == (not reloads) and not llm.requests
    if lora is not None:
        assert ratio_error(model, sampler.sample(ROWS, PARAMS, use_base_model=True), disable_lora=True) < 1e-3


def test_a_merged_sync_that_fails_midway_changes_nothing_and_is_sent_again(monkeypatch):
    vllm_double.install(monkeypatch)
    folder = model_folder("qwen3")
    model, sampler = build(folder, adapter_folder(folder)), vLLMSampler(folder)
    weights, manager = model.get_state_dict(adapter_name=""), CheckpointEngineManager(model, sampler)
    manager.sync_weights(merge_and_sync=False)
    llm = sampler._engine.llm
    llm.fail_after = 5
    with pytest.raises(MemoryError):
        manager.sync_weights()
    llm.fail_after = None
    assert ratio_error(model, sampler.sample(ROWS, PARAMS)) < 1e-3 and llm.reloads == 1
    assert_same_tensors(model.get_state_dict(adapter_name=""), weights)


def test_scores_stops_streams_and_saved_adapters(monkeypatch):
    vllm_double.install(monkeypatch)
    folder, params = chat_model_folder(), {"max_tokens": 12, "seed": 0, "logprobs": 3}
    sampler, adapter = vLLMSampler(folder), adapter_folder(folder)
    scoring = {"max_tokens": 0, "prompt_logprobs": 2, "num_samples": 2}
    (own,), (wanted,) = (
        one.sample(ROWS[0], scoring, adapter_path=adapter) for one in (sampler, TorchSampler(folder, FP32))
    )
    assert own.prompt_logprobs[1:] == pytest.approx(wanted.prompt_logprobs[1:], abs=1e-4) and tokens([own]) == [[], []]
    assert [list(dict(best)) for best in own.topk_prompt_logprobs[1:]] == [
        list(dict(best)) for best in wanted.topk_prompt_logprobs[1:]
    ]
    (whole,) = sequences(sampler.sample(ROWS[0], params))
    assert {len(best) for best in whole.logprobs} == {3}
    stop = next(character for character in whole.decoded[:-1] if character.isascii())
    pieces, reasons = zip(*sampler.sample_stream(ROWS[0], params | {"stop": stop}), strict=True)
    assert ("".join(pieces), reasons[-1]) == (whole.decoded.split(stop)[0], "stop") and not sampler._engine.llm.requests
    for name in ("logprobs_mode", "no_such_argument"):
        with pytest.raises(ValueError, match=name):
            vLLMSampler(folder, {name: 1})


@pytest.mark.parametrize("obstacle", ["not installed", "not for CPUs"])
def test_on_a_cpu_without_it_one_notice_and_the_built_in_sampler(obstacle, monkeypatch):
    vllm_double.install(monkeypatch, for_cpu=False)
    if obstacle == "not installed":
        monkeypatch.setitem(sys.modules, "vllm", None)
    notices, folder = [], model_folder("qwen3")
    samplers._announce_fallback.cache_clear()
    monkeypatch.setattr(get_logger(), "warning", lambda text, *values: notices.append(text % values))
    for _ in range(2):
        sampled = vLLMSampler(folder, FP32 | {"gpu_memory_utilization": 0.5}).sample(ROWS, PARAMS)
    assert sampled == TorchSampler(folder, FP32).sample(ROWS, PARAMS)
    assert len(notices) == 1 and obstacle in notices[0] and "gpu_memory_utilization" in notices[0]


def test_on_a_gpu_without_it_an_error(monkeypatch):
    monkeypatch.setitem(sys.modules, "vllm", None)
    monkeypatch.setattr(base, "select_device", lambda _: torch.device("cuda", 0))
    with pytest.raises(ImportError, match=r"needs vLLM.*TorchSampler"):
        vLLMSampler(model_folder("qwen3"))
