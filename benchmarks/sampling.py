"""Sample 8 answers to each of some GSM8K problems, with `TorchSampler` and with transformers' batched `generate`."""

import argparse
import time
from collections.abc import Callable
from pathlib import Path

import torch
from peft import LoraConfig, get_peft_model
from transformers import AutoModelForCausalLM

from benchmarks.workload import DEVICE
from twinkle_kernels.bench.machine import hardware, versions
from twinkle_mcore.data_format import SamplingParams
from twinkle_mcore.dataset import Dataset, DatasetMeta
from twinkle_mcore.model import MegatronModel
from twinkle_mcore.runtime.device import compute_dtype, keep_freed_host_memory
from twinkle_mcore.runtime.hub import resolve_model
from twinkle_mcore.sampler import TorchSampler

GROUP, TEMPERATURE = 8, 0.7

type Generate = Callable[[list[list[int]], int], int]  # from prompts and a limit to the number of sampled tokens


def twinkle(folder: Path, lora: LoraConfig | None) -> Generate:
    model, sampler = MegatronModel(folder), TorchSampler(folder)
    if lora:
        model.add_adapter_to_model("default", lora)
    sampler.wake_up()

    def generate(prompts: list[list[int]], limit: int) -> int:
        params = SamplingParams(max_tokens=limit, temperature=TEMPERATURE, num_samples=GROUP)
        responses = sampler.sample([{"input_ids": prompt} for prompt in prompts], params)
        return sum(len(sequence.tokens) for response in responses for sequence in response.sequences)

    return generate


def transformers(folder: Path, lora: LoraConfig | None) -> Generate:
    model = AutoModelForCausalLM.from_pretrained(folder, dtype=compute_dtype("auto", DEVICE)).to(DEVICE)
    ends = torch.tensor(model.generation_config.eos_token_id, device=DEVICE).flatten()
    model = (get_peft_model(model, lora, autocast_adapter_dtype=False) if lora else model).eval()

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


def main() -> None:
    contenders = {"transformers": transformers, "twinkle": twinkle}
    parser = argparse.ArgumentParser(prog="python -m benchmarks.sampling", description=__doc__)
    parser.add_argument("--data", type=Path, required=True, help="gsm8k_train.jsonl, or the folder that holds it")
    parser.add_argument("--model", default="HuggingFaceTB/SmolLM2-135M-Instruct", help="default: %(default)s")
    parser.add_argument("--prompts", type=int, default=4, help="default: %(default)s")
    parser.add_argument("--max-tokens", type=int, default=128, help="default: %(default)s")
    parser.add_argument("--lora", action="store_true", help="with an adapter of rank 8 on every linear layer")
    parser.add_argument("--only", nargs="+", choices=contenders, default=list(contenders))
    arguments = parser.parse_args()
    if min(arguments.prompts, arguments.max_tokens) < 1:
        parser.error("--prompts and --max-tokens must be at least 1.")
    file = arguments.data / "gsm8k_train.jsonl" if arguments.data.is_dir() else arguments.data
    try:
        folder, dataset = (
            resolve_model(arguments.model),
            Dataset(DatasetMeta(file, data_slice=range(arguments.prompts))),
        )
    except (ValueError, FileNotFoundError) as error:
        parser.error(str(error))
    dataset.set_template("Template", model_id=folder)
    dataset.encode(add_generation_prompt=True)
    prompts = [row["input_ids"] for row in dataset]
    keep_freed_host_memory()  # for both, as they share this process
    torch.manual_seed(0)

    print(hardware(DEVICE), versions(("torch", "transformers", "peft", "twinkle-mcore")), sep="\n")
    print(f"{len(prompts)} prompts of {sum(map(len, prompts))} tokens in all, {GROUP} samples each\n")
    print(f"{'':<14}{'tokens':>8}{'seconds':>9}{'CPU seconds':>13}{'tokens/s':>10}{'x first':>9}")
    first = None
    for name in arguments.only:
        generate = contenders[name](folder, LoraConfig(r=8, target_modules="all-linear") if arguments.lora else None)
        generate([prompt[:4] for prompt in prompts], 2)
        start, cpu_start = time.perf_counter(), time.process_time()
        count = generate(prompts, arguments.max_tokens)
        seconds, cpu_seconds = time.perf_counter() - start, time.process_time() - cpu_start
        first = first or count / seconds
        rate = f"{count / seconds:>10.1f}{count / seconds / first:>9.2f}"
        print(f"{name:<14}{count:>8}{seconds:>9.2f}{cpu_seconds:>13.2f}{rate}", flush=True)


if __name__ == "__main__":
    main()
