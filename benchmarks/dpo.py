"""The `dpo` workload: DPO with LoRA on 2 pairs a step, each a four-shot GSM8K prompt with two solutions."""

import argparse
import sys
from itertools import batched

from benchmarks.group import PROMPTS_PER_STEP, read_groups
from benchmarks.runner import compare
from benchmarks.workload import Sample, Workload
from twinkle_mcore.data_format import IGNORE_INDEX

_WITH_DPO = ("trl-defaults", "trl-tuned", "twinkle-mcore")


def _up_to_last_label(sample: Sample) -> Sample:
    """TRL scores every token after the prompt, so what a template writes after the end of a turn is cut."""
    last = max(index for index, label in enumerate(sample["labels"]) if label != IGNORE_INDEX)
    return {name: values[: last + 2] for name, values in sample.items()}


def main() -> None:
    parser = argparse.ArgumentParser(prog="python -m benchmarks.dpo", description=__doc__)
    parser.add_argument("--peer-batch", type=int, choices=(1, 2), default=1, help="pairs in a micro-batch of trl-tuned")
    arguments, folder, groups = read_groups(parser, ["trl-tuned", "twinkle-mcore"], steps=3)
    if not set(arguments.only) <= set(_WITH_DPO):
        parser.error(f"Only {', '.join(_WITH_DPO)} can run DPO.")
    pairs = [[_up_to_last_label(group[-1]), _up_to_last_label(group[0])] for group in groups]
    steps = [[sample for pair in own for sample in pair] for own in batched(pairs, PROMPTS_PER_STEP)]
    workload = Workload("dpo", str(folder), steps, peer_batch=arguments.peer_batch, dpo_beta=0.1)
    sys.exit(0 if compare(workload, arguments.only, arguments.json, baseline="trl-tuned") else 1)


if __name__ == "__main__":
    main()
