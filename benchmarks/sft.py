"""The `sft` workload: LoRA on one GSM8K problem and answer per chat, 8 chats a step in file order."""

import argparse
import sys
from itertools import batched
from pathlib import Path

from benchmarks.contenders import CONTENDERS
from benchmarks.runner import compare, parse_arguments
from benchmarks.workload import DEVICE, SMALL_MODEL, WARM_UP_STEPS, Workload
from twinkle_mcore.dataset import Dataset, DatasetMeta
from twinkle_mcore.runtime.hub import resolve_model

SAMPLES_PER_STEP = 8


def sft_workload(data: Path, model_id: str, timed_steps: int) -> Workload:
    """Tokenize once, so that every contender gets the same ids and labels."""
    file = data / "gsm8k_train.jsonl" if data.is_dir() else data
    rows = (WARM_UP_STEPS + timed_steps) * SAMPLES_PER_STEP
    dataset = Dataset(DatasetMeta(file, data_slice=range(rows)))
    if len(dataset) < rows:
        raise ValueError(f"{file} has {len(dataset)} rows, but {timed_steps} steps and the warm-up need {rows}.")
    folder = resolve_model(model_id)
    dataset.set_template("Template", model_id=folder)
    dataset.encode()
    samples = [{"input_ids": row["input_ids"], "labels": row["labels"]} for row in dataset]
    return Workload("sft", str(folder), [list(step) for step in batched(samples, SAMPLES_PER_STEP)])


def main() -> None:
    parser = argparse.ArgumentParser(prog="python -m benchmarks.sft", description=__doc__)
    parser.add_argument("--data", type=Path, required=True, help="gsm8k_train.jsonl, or the folder that holds it")
    parser.add_argument("--model", default=SMALL_MODEL, help="default: %(default)s")
    parser.add_argument("--peer-batch", type=int, default=1, help="samples in a micro-batch of the tuned peers")
    parser.add_argument("--peer-experts", help="adapt experts too, and run them in the peers as grouped_mm or eager")
    contenders = [name for name in CONTENDERS if name != "liger-peer" or DEVICE.type == "cuda"]
    arguments = parse_arguments(parser, contenders, steps=8)
    try:
        workload = sft_workload(arguments.data, arguments.model, arguments.steps)
    except (ValueError, FileNotFoundError) as error:
        parser.error(str(error))
    workload.peer_batch, workload.peer_experts = arguments.peer_batch, arguments.peer_experts
    sys.exit(0 if compare(workload, arguments.only, arguments.json) else 1)


if __name__ == "__main__":
    main()
