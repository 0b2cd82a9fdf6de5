"""Run the command line as a job."""

import json
import os
import subprocess
import sys
from pathlib import Path

from tests.support.models import chat_model_folder
from tests.support.ranks import Job
from twinkle_mcore.cli import main

ROOT = Path(__file__).parents[2]
SAMPLE = ROOT / "examples/sample.jsonl"


def start(*arguments, ranks=1, **options):
    return Job(ranks, main, list(map(str, arguments)), **options)


def train_flags(output, *flags, data=SAMPLE):
    return ["train", "--model", chat_model_folder(), "--data", data, "--output", output, *flags]


def succeed(job):
    ended = job.wait()
    assert not any(rank.status for rank in ended), "\n".join(rank.output for rank in ended)
    return ended[0].output


def logged(output, name="loss"):
    return [json.loads(line)[name] for line in (output / "metrics.jsonl").read_text().splitlines()]


def torchrun(*arguments, cwd):
    command = [sys.executable, "-m", "torch.distributed.run", *map(str, arguments)]
    environment = os.environ | {"CUDA_VISIBLE_DEVICES": "", "OMP_NUM_THREADS": "1"}
    return subprocess.Popen(
        command, cwd=cwd, env=environment, stdout=subprocess.PIPE, stderr=subprocess.STDOUT, text=True
    )


def output_of(process):
    try:
        output = process.communicate(timeout=600)[0]
    finally:
        process.terminate()
    assert process.returncode == 0, output
    return output
