"""Run contenders one after another, each in a process of its own, and print what they measured."""

import json
import os
import platform
import subprocess
import sys
import tempfile
from collections.abc import Sequence
from dataclasses import asdict
from importlib import metadata
from pathlib import Path
from typing import Any

import torch

from benchmarks.contenders import BASELINE, CONTENDERS, Result
from benchmarks.workload import DEVICE, WARM_UP_STEPS, Workload

_PACKAGES = ("torch", "transformers", "peft", "trl", "megatron-core", "twinkle-mcore")
_COLUMNS = (
    ("tokens/s", "tokens_per_second", ",.0f"),
    ("x tuned peer", "ratio", ".2f"),
    ("peak MiB", "peak_mib", ",.0f"),
    ("first loss", "first_loss", ".4f"),
    ("last loss", "last_loss", ".4f"),
)


def compare(workload: Workload, names: Sequence[str], json_file: Path | None) -> bool:
    """Print the table, and return whether every contender finished."""
    results: dict[str, Result] = {}
    report = {
        "workload": workload.name,
        "model": workload.model_folder,
        "timed_steps": len(workload.steps) - WARM_UP_STEPS,
        "timed_tokens": workload.timed_tokens,
        "hardware": _hardware(),
        "versions": _versions(),
    }
    for name in names:
        print(f"Running {name} ...", file=sys.stderr, flush=True)
        results[name] = _run_apart(name, workload)
        _add_ratios(results)
        if json_file:  # After each contender, so that an interrupted run keeps what it has.
            json_file.write_text(json.dumps({**report, "results": results}, indent=2) + "\n")
    print(*(f"{key}: {value}" for key, value in report.items()), "", _table(results), sep="\n")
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


def _add_ratios(results: dict[str, Result]) -> None:
    baseline = results.get(BASELINE, {}).get("tokens_per_second")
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


def _hardware() -> str:
    if DEVICE.type == "cuda":
        return torch.cuda.get_device_name()
    cpuinfo = Path("/proc/cpuinfo")
    lines = cpuinfo.read_text().splitlines() if cpuinfo.exists() else []
    names = (line.partition(":")[2].strip() for line in lines if line.startswith("model name"))
    return f"{next(names, platform.machine())}, {torch.get_num_threads()} threads"


def _versions() -> dict[str, Any]:
    installed = {package: next(iter(metadata.distributions(name=package)), None) for package in _PACKAGES}
    return {"python": platform.python_version()} | {name: found.version for name, found in installed.items() if found}


def _run_here(name: str, job: str, answer: str) -> None:
    torch.manual_seed(0)
    result = CONTENDERS[name](Workload(**json.loads(Path(job).read_text())))
    Path(answer).write_text(json.dumps(result))


if __name__ == "__main__":
    _run_here(*sys.argv[1:])
