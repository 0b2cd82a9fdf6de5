"""The `group` workload: LoRA on 2 four-shot GSM8K prompts a step with 4 solutions each, the last answer labelled."""

import argparse
import json
import sys
from itertools import batched
from pathlib import Path
from typing import Any

from benchmarks.runner import compare, parse_arguments
from benchmarks.workload import SMALL_MODEL, WARM_UP_STEPS, Sample, Workload
from twinkle_mcore.runtime.hub import resolve_model
from twinkle_mcore.template import Template

SHOTS, PROMPTS_PER_STEP = 4, 2


def _rows(file: Path) -> list[dict[str, Any]]:
    return [json.loads(line) for line in file.read_text(encoding="utf-8").splitlines()]


def groups(data: Path, folder: Path, count: int) -> list[list[Sample]]:
    """Prompt i has the training rows from 4i on as its earlier turns."""
    template, shots, problems = Template(folder), _rows(data / "gsm8k_train.jsonl"), _rows(data / "gsm8k_groups.jsonl")
    if count > min(len(problems), len(shots) // SHOTS):
        raise ValueError(f"{data} has too few rows for {count} prompts.")
    found = []
    for problem, examples in zip(problems[:count], batched(shots, SHOTS), strict=False):
        turns = [text for row in examples for text in (row["question"], row["answer"])] + [problem["question"]]
        prompt = [
            {"role": "assistant", "content": text, "loss": False} if index % 2 else {"role": "user", "content": text}
            for index, text in enumerate(turns)
        ]
        answers = [entry["solution"] for entry in problem.values() if isinstance(entry, dict)]
        chats = [{"messages": [*prompt, {"role": "assistant", "content": answer}]} for answer in answers]
        found.append([{name: row[name] for name in ("input_ids", "labels")} for row in template.batch_encode(chats)])
    return found


def read_groups(
    parser: argparse.ArgumentParser, contenders: list[str], steps: int
) -> tuple[argparse.Namespace, Path, list[list[Sample]]]:
    """The command line, the model's folder, and as many groups as the steps need."""
    parser.add_argument("--data", type=Path, required=True, help="with gsm8k_train.jsonl and gsm8k_groups.jsonl")
    parser.add_argument("--model", default=SMALL_MODEL, help="default: %(default)s")
    arguments = parse_arguments(parser, contenders, steps)
    try:
        folder = resolve_model(arguments.model)
        found = groups(arguments.data, folder, (WARM_UP_STEPS + arguments.steps) * PROMPTS_PER_STEP)
    except (ValueError, OSError) as error:
        parser.error(str(error))
    return arguments, folder, found


def main() -> None:
    parser = argparse.ArgumentParser(prog="python -m benchmarks.group", description=__doc__)
    arguments, folder, found = read_groups(parser, ["tuned-peer", "twinkle-mcore", "matmul-limit"], steps=4)
    steps = [[sample for group in own for sample in group] for own in batched(found, PROMPTS_PER_STEP)]
    sys.exit(0 if compare(Workload("group", str(folder), steps), arguments.only, arguments.json) else 1)


if __name__ == "__main__":
    main()
