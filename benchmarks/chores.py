"""The waits around training: `--help`, start-up, loading, saving and converting. Each gives its `seconds`."""

import json
import os
import subprocess
import sys
import tempfile
import time
from collections.abc import Callable
from pathlib import Path
from typing import Any

from benchmarks.processes import peak_resident_bytes

_BIN = Path(sys.executable).parent


def _seconds(action: Callable[[], object]) -> float:
    started = time.perf_counter()
    action()
    return time.perf_counter() - started


def _command(*words: object) -> float:
    return _seconds(lambda: subprocess.run(list(map(str, words)), check=True, stdout=subprocess.DEVNULL))


def help_text(program: str) -> dict[str, Any]:
    return {"seconds": min(_command(_BIN / program, "--help") for _ in range(3))}


def our_first_step(model: str, chats: str) -> dict[str, Any]:
    with tempfile.TemporaryDirectory() as folder:
        started, run = time.time(), Path(folder, "run")
        sizes = "--steps", 1, "--batch-size", 1
        _command(_BIN / "twinkle-mcore", "train", "--model", model, "--data", chats, "--output", run, *sizes)
        return {"seconds": json.loads((run / "metrics.jsonl").read_text())["time"] - started}


def trl_first_step(model: str, chats: str) -> dict[str, Any]:
    """The shortest script that does the same, in this new process. It is not charged for Python's own start."""
    started = time.time()
    from datasets import Dataset
    from peft import LoraConfig
    from trl import SFTConfig, SFTTrainer

    from benchmarks.workload import DEVICE, DTYPE
    from twinkle_mcore.runtime.device import keep_freed_host_memory

    keep_freed_host_memory()
    with tempfile.TemporaryDirectory() as folder:
        config = SFTConfig(
            folder,
            max_steps=1,
            per_device_train_batch_size=1,
            gradient_checkpointing=False,
            model_init_kwargs={"dtype": DTYPE},
            bf16=DTYPE.itemsize == 2,
            use_cpu=DEVICE.type == "cpu",
            save_strategy="no",
            report_to="none",
        )
        adapter = LoraConfig(r=8, target_modules="all-linear")
        SFTTrainer(model, config, train_dataset=Dataset.from_json(chats), peft_config=adapter).train()
        return {"seconds": time.time() - started}


def load_or_save(library: str, model: str, saves: bool) -> dict[str, Any]:
    """After the imports. Loading ends once every weight has been read, and saving once all is on the disk."""
    from transformers import Qwen3ForCausalLM  # by name, as the Auto class would import it while the clock runs

    from benchmarks.workload import DEVICE, DTYPE, now

    if library == "transformers":
        load = lambda: Qwen3ForCausalLM.from_pretrained(model, dtype=DTYPE, device_map=DEVICE)  # noqa: E731
    else:
        from twinkle_mcore.model import MegatronModel

        load = lambda: MegatronModel(model)  # noqa: E731
    started, loaded = now(), load()
    for module in [loaded] if library == "transformers" else loaded.model:
        for weight in module.parameters():
            weight.data.flatten()[::1024].sum()  # a mapped file is read only when it is touched
    seconds = now() - started
    if saves:
        with tempfile.TemporaryDirectory() as folder:
            save = loaded.save_pretrained if library == "transformers" else loaded.save
            os.sync()
            seconds = _seconds(lambda: save(f"{folder}/saved")) + _seconds(os.sync)
    return {"seconds": seconds, "peak_mib": peak_resident_bytes() / 2**20}


def convert(model: str) -> dict[str, Any]:
    with tempfile.TemporaryDirectory() as folder:
        return {"seconds": _command(_BIN / "twinkle-mcore", "convert", model, f"{folder}/to", "--to", "megatron")}


def copy(model: str) -> dict[str, Any]:
    with tempfile.TemporaryDirectory() as folder:
        os.sync()
        return {"seconds": _command("cp", "-r", "--reflink=never", model, f"{folder}/to") + _seconds(os.sync)}
