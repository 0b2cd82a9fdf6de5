"""`twinkle-mcore bench`."""

import contextlib
import importlib.util
import json
import sys
from collections.abc import Sequence

from twinkle_kernels.bench import report, suite
from twinkle_kernels.bench.cases import OURS
from twinkle_kernels.bench.machine import hardware, versions
from twinkle_mcore.cli.tool_settings import BenchSettings
from twinkle_mcore.runtime.device import compute_dtype, select_device


def run_bench(ops: Sequence[str], settings: BenchSettings) -> None:
    if settings.plot and importlib.util.find_spec("matplotlib") is None:
        raise ImportError("--plot needs matplotlib: pip install 'twinkle-mcore[bench]'.")
    device = select_device(settings.device)
    dtype = compute_dtype(settings.mixed_precision, device)
    jobs = suite.plan(ops, settings.size, settings.only, device, dtype)
    title = f"{hardware(device)}, {dtype}"
    about = {
        "hardware": hardware(device),
        "dtype": str(dtype),
        "versions": versions(["torch", "triton", "liger-kernel"]),
    }
    rows: list[suite.Row] = []
    try:
        with contextlib.closing(suite.run(jobs, settings.seconds, settings.time_limit)) as results:
            for row in results:
                rows.append(row)
                print(f"[{len(rows)}/{len(jobs)}] {row['op']}, {row['size']}, {row['contender']}", file=sys.stderr)
                if settings.json:
                    settings.json.write_text(json.dumps({**about, "results": rows}, indent=2) + "\n")
    finally:  # An interrupted run still shows what it has.
        print(title, report.tables(rows), sep="\n\n", flush=True)
        if settings.plot and rows:
            report.plot(rows, title, settings.plot)
    if unmeasured := [row["op"] for row in rows if row["contender"] == OURS and report.why_unmeasured(row)]:
        raise ValueError(f"twinkle_kernels could not run {', '.join(dict.fromkeys(unmeasured))}.")
