"""Call a function in a process of its own, so that it inherits no imports, caches or memory."""

import importlib
import json
import os
import re
import resource
import subprocess
import sys
import tempfile
from collections.abc import Callable
from pathlib import Path
from typing import Any


def run_apart(function: Callable[..., dict[str, Any]], *arguments: Any, ranks: int = 1) -> dict[str, Any]:
    """The first rank's result, or an `error`. Arguments and results travel as JSON."""
    spec = sys.modules[function.__module__].__spec__
    assert spec is not None
    launcher = ["-m", "torch.distributed.run", "--standalone", "--local-addr=127.0.0.1", f"--nproc_per_node={ranks}"]
    # With more GPUs in sight, TRL would use them all and multiply its batch.
    gpus = os.environ.get("CUDA_VISIBLE_DEVICES", ",".join(map(str, range(ranks)))).split(",")[:ranks]
    env = {**os.environ, "CUDA_VISIBLE_DEVICES": ",".join(gpus), "HF_DATASETS_DISABLE_PROGRESS_BARS": "1"}
    if ranks > 1:  # torchrun would give each one thread
        import torch

        env["OMP_NUM_THREADS"] = str(max(1, torch.get_num_threads() // ranks))
    with tempfile.TemporaryDirectory() as folder:
        Path(folder, "call.json").write_text(json.dumps([spec.name, function.__name__, arguments]))
        process = subprocess.run(
            [sys.executable, *(launcher if ranks > 1 else []), "-m", __name__, folder],
            cwd=Path(__file__).parent.parent,
            env={**env, "HF_DATASETS_CACHE": folder},
            capture_output=True,
            text=True,
        )
        if process.returncode == 0:
            return json.loads(Path(folder, "result.json").read_text())
    print(process.stderr[-3000:], file=sys.stderr)
    errors = re.findall(r"\b\w*Error: .+", process.stderr)
    return {"error": f"exit status {process.returncode}" + (f", {errors[0 if ranks > 1 else -1]}" if errors else "")}


def peak_resident_bytes() -> int:
    if sys.platform != "linux":
        return resource.getrusage(resource.RUSAGE_SELF).ru_maxrss
    # Here getrusage would start from the parent's peak.
    return 1024 * int(Path("/proc/self/status").read_text().split("VmHWM:")[1].split()[0])


def _answer(folder: Path) -> None:
    module, name, arguments = json.loads((folder / "call.json").read_text())
    result = getattr(importlib.import_module(module), name)(*arguments)
    if os.environ.get("LOCAL_RANK", "0") == "0":
        (folder / "result.json").write_text(json.dumps(result))


if __name__ == "__main__":
    _answer(Path(sys.argv[1]))
