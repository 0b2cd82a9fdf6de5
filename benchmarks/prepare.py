"""The `prepare` workload: from a JSON Lines file of chats to packed rows with labels on the answers, beside TRL."""

import argparse
import json
import os
import resource
import sys
import tempfile
import time
from collections.abc import Callable, Iterable, Mapping
from itertools import cycle, islice
from pathlib import Path
from typing import Any

import numpy as np

from benchmarks.processes import run_apart
from benchmarks.tables import markdown

CAPACITY = 2048
CORES = len(os.sched_getaffinity(0)) if sys.platform == "linux" else os.cpu_count() or 1
OURS = "twinkle-mcore"
_ROWS_READ = 1000
_COLUMNS = {
    "contender": "s",
    "chats": ",",
    "seconds": ".1f",
    "CPU seconds": ".1f",
    "chats/s": ",.0f",
    "x TRL": ".2f",
    "rows": ",",
    "fill": ".2%",
    "tokens": ",",
    "rows read/s": ",.0f",
}

type Preparation = Callable[[], Any]  # What is timed. Imports and loading the tokenizer come before it.
type Result = dict[str, Any]


def ours(file: str, model: str) -> Preparation:
    from twinkle_mcore.dataset import DatasetMeta, PackingDataset
    from twinkle_mcore.template import Template

    template = Template(model, max_length=CAPACITY)

    def prepare() -> Any:
        dataset = PackingDataset(DatasetMeta(file))
        dataset.set_template(template)
        dataset.encode()
        dataset.pack_dataset()
        return dataset

    return prepare


def trl(file: str, model: str) -> Preparation:
    """`SFTTrainer`'s own preparation, with a process for each core. The model is never run, so it is tiny."""
    import datasets
    from transformers import AutoTokenizer, LlamaConfig, LlamaForCausalLM
    from trl import SFTConfig, SFTTrainer

    tokenizer = AutoTokenizer.from_pretrained(model)
    sizes = {"hidden_size": 8, "intermediate_size": 8, "num_hidden_layers": 1, "num_attention_heads": 1}
    options = {"packing": True, "max_length": CAPACITY, "assistant_only_loss": True}
    config = SFTConfig(str(Path(file).parent), **options, use_cpu=True, bf16=False, report_to="none")
    trainer = SFTTrainer(
        LlamaForCausalLM(LlamaConfig(vocab_size=len(tokenizer), **sizes)),
        config,
        train_dataset=datasets.Dataset.from_list([_chat("Ready?", "Yes.")]),
        processing_class=tokenizer,
    )
    config.dataset_num_proc = CORES

    def prepare() -> Any:
        chats = datasets.Dataset.from_json(file)
        return trainer._prepare_dataset(chats, tokenizer, config, True, None, "train")

    return prepare


CONTENDERS = {"trl": trl, OURS: ours}


def write_chats(problems: Iterable[Mapping[str, str]], count: int, file: Path) -> None:
    """The problems over and over, numbered so that no two chats are the same."""
    with file.open("w", encoding="utf-8") as lines:
        for number, problem in enumerate(islice(cycle(problems), count)):
            lines.write(json.dumps(_chat(f"{number}. {problem['question']}", problem["answer"])) + "\n")


def measure(name: str, file: str, model: str) -> Result:
    prepare = CONTENDERS[name](file, model)
    started, cpu_started = time.perf_counter(), _cpu_seconds()
    packed = prepare()
    seconds, cpu_seconds = time.perf_counter() - started, _cpu_seconds() - cpu_started
    tokens = int(packed.lengths().sum()) if name == OURS else sum(map(sum, packed["seq_lengths"]))
    # Our rows are joined as they are read, so reading is measured too.
    some = np.random.RandomState(0).permutation(len(packed))[:_ROWS_READ].tolist()
    started = time.perf_counter()
    for index in some:
        packed[index]
    return {
        "seconds": seconds,
        "CPU seconds": cpu_seconds,
        "rows": len(packed),
        "fill": tokens / (len(packed) * CAPACITY),
        "tokens": tokens,
        "rows read/s": len(some) / (time.perf_counter() - started),
    }


def table(results: list[Result]) -> str:
    peer = {result["chats"]: result["seconds"] for result in results if result["contender"] == "trl"}
    rows = [result | {"chats/s": result["chats"] / result["seconds"]} for result in results]
    for row in rows:
        row["x TRL"] = peer[row["chats"]] / row["seconds"] if row["chats"] in peer else None
    return markdown(_COLUMNS, rows)


def main() -> None:
    from twinkle_mcore.runtime.hub import resolve_model

    parser = argparse.ArgumentParser(prog="python -m benchmarks.prepare", description=__doc__)
    parser.add_argument("--data", type=Path, required=True, help="gsm8k_train.jsonl, or the folder that holds it")
    parser.add_argument("--model", default="HuggingFaceTB/SmolLM2-135M-Instruct", help="default: %(default)s")
    parser.add_argument("--chats", type=int, default=100_000, help="default: %(default)s")
    parser.add_argument("--scale", type=int, metavar="N", help="also run twinkle-mcore on N times as many chats")
    parser.add_argument("--only", nargs="+", choices=CONTENDERS, default=list(CONTENDERS))
    arguments = parser.parse_args()
    if arguments.chats < 1 or (arguments.scale is not None and arguments.scale < 2):
        parser.error("--chats must be at least 1, and --scale at least 2.")
    try:
        data = arguments.data / "gsm8k_train.jsonl" if arguments.data.is_dir() else arguments.data
        problems = [json.loads(line) for line in data.read_bytes().splitlines()]
        model = str(resolve_model(arguments.model, weights=False))
    except (ValueError, OSError) as error:
        parser.error(str(error))
    runs = [(name, arguments.chats) for name in arguments.only]
    runs += [(OURS, arguments.chats * arguments.scale)] if arguments.scale else []
    results = [_run_apart(name, problems, chats, model) for name, chats in runs]
    print(f"{arguments.model}, rows of {CAPACITY} tokens, {CORES} cores\n\n{table(results)}")


def _run_apart(name: str, problems: list[dict[str, str]], chats: int, model: str) -> Result:
    """In a new process, with an empty cache."""
    print(f"Running {name} on {chats:,} chats ...", file=sys.stderr, flush=True)
    with tempfile.TemporaryDirectory() as folder:
        file = Path(folder, "chats.jsonl")
        write_chats(problems, chats, file)
        result = run_apart(measure, name, str(file), model)
    if "error" in result:
        sys.exit(f"{name} failed with {result['error']}")
    return {"contender": name, "chats": chats, **result}


def _chat(question: str, answer: str) -> dict[str, Any]:
    return {"messages": [{"role": "user", "content": question}, {"role": "assistant", "content": answer}]}


def _cpu_seconds() -> float:
    usages = map(resource.getrusage, (resource.RUSAGE_SELF, resource.RUSAGE_CHILDREN))
    return sum(usage.ru_utime + usage.ru_stime for usage in usages)


if __name__ == "__main__":
    main()
