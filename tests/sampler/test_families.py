"""Each family's cached decoding against transformers and against the trainer."""

import pytest
import torch

from tests.sampler.helpers import FP32, prompts, ratio_error, tokens
from tests.support.models import FAMILIES, adapter_folder, build, everywhere, model_folder
from twinkle_mcore.sampler import TorchSampler
from twinkle_mcore.verify import oracle

pytestmark = pytest.mark.filterwarnings("ignore::UserWarning")

# The long prompt is fed in two chunks, and fills more than a page.
PROMPTS, SMALL_STEPS = prompts(70, 1, 9), FP32 | {"max_num_batched_tokens": 48}


def generated(reference, rows, **options):
    ids = [torch.tensor([row["input_ids"]]) for row in rows]
    outputs = [reference.generate(input_ids=own, attention_mask=torch.ones_like(own), **options) for own in ids]
    return [output[0, own.shape[1] :].tolist() for own, output in zip(ids, outputs, strict=True)]


@pytest.mark.parametrize("family", FAMILIES)
def test_greedy_equals_transformers_and_the_ratio_is_one(family):
    base = model_folder(family)
    adapter = adapter_folder(base, **everywhere(base))
    model, sampler = build(base, adapter), TorchSampler(base, SMALL_STEPS)
    wanted = generated(oracle.load_reference(base, adapter), PROMPTS, max_new_tokens=8, do_sample=False)
    assert tokens(sampler.sample(PROMPTS, {"max_tokens": 8, "temperature": 0})) == wanted
    assert ratio_error(model, sampler.sample(PROMPTS, {"max_tokens": 10, "temperature": 0.7, "num_samples": 3})) < 1e-3


@pytest.mark.parametrize("family", ["granite", "gemma3_text"])
def test_an_adapter_on_the_embedding_the_head_and_whole_modules(family):
    base = model_folder(family)
    model = build(base, adapter_folder(base, target_modules=["embed_tokens", "lm_head"], modules_to_save=["k_proj"]))
    assert ratio_error(model, TorchSampler(base).sample(PROMPTS, {"max_tokens": 5, "temperature": 0.7})) < 1e-3


def test_alone_it_loads_the_model_and_penalizes_repeats_as_transformers_does():
    base = model_folder("llama")
    options = {"max_new_tokens": 20, "do_sample": False, "repetition_penalty": 1.5}
    sampled = TorchSampler(base, FP32).sample(PROMPTS, {"max_tokens": 20, "temperature": 0, "repetition_penalty": 1.5})
    assert tokens(sampled) == generated(oracle.load_reference(base), PROMPTS, **options)
