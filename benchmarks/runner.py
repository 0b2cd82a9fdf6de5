"""Run contenders one after another, each in a process of its own, and print what they measured."""

import argparse
import json
import os
import subprocess
import sys
import tempfile
from collections.abc import Sequence
from dataclasses import asdict
from pathlib import Path

import torch

from benchmarks.contenders import CONTENDERS, Result
from benchmarks.workload import DEVICE, DTYPE, WARM_UP_STEPS, Workload
from twinkle_kernels.bench.machine import hardware, versions

_PACKAGES = ("torch", "transformers", "peft", "trl", "liger-kernel", "megatron-core", "twinkle-mcore")
_COLUMNS = (
    ("tokens/s", "tokens_per_second", ",.0f"),
    ("x baseline", "ratio", ".2f"),
    ("peak MiB", "peak_mib", ",.0f"),
    ("first loss", "first_loss", ".4f"),
    ("last loss", "last_loss", ".4f"),
)


def parse_arguments(parser: argparse.ArgumentParser, contenders: Sequence[str], steps: int) -> argparse.Namespace:
    """Add the flags that every workload has, with these defaults, and parse the command line."""
    parser.add_argument("--steps", type=int, default=steps, help="timed steps after the warm-up (default: %(default)s)")
    parser.add_argument("--only", nargs="+", default=contenders, metavar="NAME", help=", ".join(CONTENDERS))
    parser.add_argument("--json", type=Path, metavar="FILE", help="also write the results here")
    arguments = parser.parse_args()
    arguments.only = [name for group in arguments.only for name in group.split(",")]
    if unknown := [name for name in arguments.only if name not in CONTENDERS]:
        parser.error(f"Unknown contender {unknown[0]!r}. Choose from {', '.join(CONTENDERS)}.")
    if arguments.steps < 1:
        parser.error(f"--steps must be at least 1, not {arguments.steps}.")
    if arguments.json and not arguments.json.parent.is_dir():
        parser.error(f"The folder {arguments.json.parent} does not exist.")
    return arguments


def compare(workload: Workload, names: Sequence[str], json_file: Path | None, baseline: str = "tuned-peer") -> bool:
    """Print the table, and return whether every contender finished."""
    results: dict[str, Result] = {}
    report = {
        "workload": workload.name,
        "model": workload.model_folder,
        "timed_steps": len(workload.steps) - WARM_UP_STEPS,
        "timed_tokens": workload.timed_tokens,
        "baseline": baseline,
        "dtype": str(DTYPE).removeprefix("torch."),
        "hardware": hardware(DEVICE),
        "versions": versions(_PACKAGES),
    }
    try:
        for name in names:
            print(f"Running {name} ...", file=sys.stderr, flush=True)
            results[name] = _run_apart(name, workload)
            _add_ratios(results, baseline)
            if json_file:
                json_file.write_text(json.dumps({**report, "results": results}, indent=2) + "\n")
    finally:  # An interrupted run still shows what it has.
        print(*(f"{key}: {value}" for key, value in report.items()), "", _table(results), sep="\n", flush=True)
    return not any("error" in result for result in results.values())


def _run_apart(name: str, workload: Workload) -> Result:
    with tempfile.TemporaryDirectory() as folder:
        job, answer = Path(folder, "workload.json"), Path(folder, "result.json")
        job.write_text(json.dumps(asdict(workload)))
        # With several GPUs in sight, TRL would use them all and multiply its batch.
        first_gpu = os.environ.get("CUDA_VISIBLE_DEVICES", "0").split(",")[0]
        process = subprocess.run(
            [sys.executable, "-m", "benchmarks.runner", name, job, answer],
            cwd=Path(__file__).parent.parent,
            env={**os.environ, "CUDA_VISIBLE_DEVICES": first_gpu},
            capture_output=True,
            text=True,
        )
        if answer.exists():
            return json.loads(answer.read_text())
    print(process.stderr[-3000:], file=sys.stderr)
    last_line = process.stderr.strip().rpartition("\n")[2]
    return {"error": f"exit status {process.returncode}: {last_line}"}


def _add_ratios(results: dict[str, Result], baseline_name: str) -> None:
    baseline = results.get(baseline_name, {}).get("tokens_per_second")
    for result in results.values():
        if baseline and "tokens_per_second" in result:
            result["ratio"] = result["tokens_per_second"] / baseline


def _table(results: dict[str, Result]) -> str:
    rows = [["contender", *(title for title, _, _ in _COLUMNS)], ["---", *["---:"] * len(_COLUMNS)]]
    for name, result in results.items():
        rows.append([name, *(format(result[key], spec) if key in result else "" for _, key, spec in _COLUMNS)])
    lines = ["| " + " | ".join([row[0].ljust(14), *(cell.rjust(12) for cell in row[1:])]) + " |" for row in rows]
    failures = [f"\n{name} failed with {result['error']}" for name, result in results.items() if "error" in result]
    return "\n".join(lines + failures)


def _run_here(name: str, job: str, answer: str) -> None:
    torch.manual_seed(0)
    result = CONTENDERS[name](Workload(**json.loads(Path(job).read_text())))
    Path(answer).write_text(json.dumps(result))


if __name__ == "__main__":
    _run_here(*sys.argv[1:])
