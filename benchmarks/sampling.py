"""Sample 8 answers to each of some GSM8K problems, with `TorchSampler` and with transformers' batched `generate`."""

from collections.abc import Callable
from pathlib import Path

import torch
from peft import LoraConfig, get_peft_model
from transformers import AutoModelForCausalLM

from benchmarks.workload import DEVICE, LORA_RANK, Result, now
from twinkle_mcore.data_format import SamplingParams
from twinkle_mcore.dataset import Dataset, DatasetMeta
from twinkle_mcore.model import MegatronModel
from twinkle_mcore.runtime.device import compute_dtype, keep_freed_host_memory
from twinkle_mcore.sampler import TorchSampler

PROMPTS, GROUP, MOST_TOKENS, TEMPERATURE = 4, 8, 128, 0.7

type Generate = Callable[[list[list[int]], int], int]  # from prompts and a limit to the number of sampled tokens


def twinkle(folder: Path, lora: LoraConfig) -> Generate:
    model, sampler = MegatronModel(folder), TorchSampler(folder)
    model.add_adapter_to_model("default", lora)
    sampler.wake_up()

    def generate(prompts: list[list[int]], limit: int) -> int:
        params = SamplingParams(max_tokens=limit, temperature=TEMPERATURE, num_samples=GROUP)
        responses = sampler.sample([{"input_ids": prompt} for prompt in prompts], params)
        return sum(len(sequence.tokens) for response in responses for sequence in response.sequences)

    return generate


def transformers(folder: Path, lora: LoraConfig) -> Generate:
    model = AutoModelForCausalLM.from_pretrained(folder, dtype=compute_dtype("auto", DEVICE)).to(DEVICE)
    ends = torch.tensor(model.generation_config.eos_token_id, device=DEVICE).flatten()
    model = get_peft_model(model, lora, autocast_adapter_dtype=False).merge_and_unload().eval()

    @torch.inference_mode()
    def generate(prompts: list[list[int]], limit: int) -> int:
        rows = [torch.tensor(prompt, device=DEVICE) for prompt in prompts]
        padded = torch.nn.utils.rnn.pad_sequence(rows, batch_first=True, padding_value=-1, padding_side="left")
        output = model.generate(
            input_ids=padded.clamp(min=0),
            attention_mask=(padded >= 0).long(),
            max_new_tokens=limit,
            num_return_sequences=GROUP,
            **{"do_sample": True, "temperature": TEMPERATURE, "top_k": 0, "top_p": 1.0, "repetition_penalty": 1.0},
        )
        ended = torch.isin(output[:, padded.shape[1] :], ends).long()
        return int((ended.cumsum(1) == ended).sum())

    return generate


CONTENDERS = {"twinkle-mcore": twinkle, "transformers": transformers}


def measure(name: str, model: str, problems: str) -> Result:
    """Both have an adapter, as in RL; the peer merges it first. The time for the prompts is included."""
    dataset = Dataset(DatasetMeta(problems, data_slice=range(PROMPTS)))
    dataset.set_template("Template", model_id=model)
    dataset.encode(add_generation_prompt=True)
    prompts = [row["input_ids"] for row in dataset]
    keep_freed_host_memory()  # it helps the peer too
    torch.manual_seed(0)
    generate = CONTENDERS[name](Path(model), LoraConfig(r=LORA_RANK, target_modules="all-linear"))
    generate([prompt[:4] for prompt in prompts], 2)
    started = now()
    return {"tokens_per_second": generate(prompts, MOST_TOKENS) / (now() - started)}
