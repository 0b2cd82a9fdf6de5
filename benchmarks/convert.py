"""Time and peak memory of `twinkle-mcore convert`, both ways, beside `cp`.

python -m benchmarks.convert --gigabytes 10
"""

import argparse
import os
import shutil
import subprocess
import sys
import tempfile
import time
from pathlib import Path
from typing import NamedTuple

# Qwen3-4B's widths, in bf16. The number of layers sets the size.
HIDDEN, MLP, HEADS, KV_HEADS, HEAD_DIM, VOCABULARY = 2560, 9728, 32, 8, 128, 151_936
LARGEST_TENSOR = 2 * VOCABULARY * HIDDEN
LAYER = 2 * HIDDEN * (3 * MLP + 2 * (HEADS + KV_HEADS) * HEAD_DIM)


class Cost(NamedTuple):
    seconds: float
    cpu_seconds: float
    peak: int


def write_models(root: Path, gigabytes: float) -> None:
    """Run in a process of its own, since a child's peak memory starts from its parent's."""
    import torch
    from transformers import Qwen3Config

    from twinkle_mcore.bridge.architecture import Architecture
    from twinkle_mcore.bridge.backbone import Backbone
    from twinkle_mcore.checkpoint.writer import write_model_files

    layers = max(1, round((gigabytes * 1e9 - LARGEST_TENSOR) / LAYER))
    noise = torch.randn(1 << 22).bfloat16()
    for name, (hidden, mlp, vocabulary) in {"hf": (HIDDEN, MLP, VOCABULARY), "tiny": (8, 8, 8)}.items():
        config = Qwen3Config(
            num_hidden_layers=layers if name == "hf" else 1,
            hidden_size=hidden,
            intermediate_size=mlp,
            vocab_size=vocabulary,
            num_attention_heads=HEADS,
            num_key_value_heads=KV_HEADS,
            head_dim=HEAD_DIM,
            tie_word_embeddings=True,
            dtype="bfloat16",
        )
        config.save_pretrained(root / name)
        shapes = Backbone.outline(Architecture.of(config)).shapes
        counts = (torch.Size(shape).numel() for shape in shapes.values())
        pieces = (noise[: count - start] for count in counts for start in range(0, count, len(noise)))
        write_model_files(root / name, shapes, torch.bfloat16, pieces)


def run(*command: object) -> Cost:
    started = time.monotonic()
    process = subprocess.Popen(list(map(str, command)), stdout=subprocess.DEVNULL)
    _, status, usage = os.wait4(process.pid, 0)
    if status:
        raise SystemExit(f"{command} failed.")
    return Cost(time.monotonic() - started, usage.ru_utime + usage.ru_stime, usage.ru_maxrss * 1024)


def convert(source: Path, destination: Path, to: str) -> Cost:
    return run(sys.executable, "-m", "twinkle_mcore", "convert", source, destination, "--to", to)


def prepare_cache(folder: Path, cold: bool) -> None:
    """Every contender finds its source all in memory, or all on the disk."""
    for path in folder.iterdir():
        with path.open("rb") as file:
            os.fsync(file.fileno())
            if cold:
                os.posix_fadvise(file.fileno(), 0, 0, os.POSIX_FADV_DONTNEED)
            while not cold and file.read(1 << 20):
                pass


def measure(root: Path, gigabytes: float, cold: bool) -> None:
    writing = f"from benchmarks.convert import *; write_models(Path(sys.argv[1]), {gigabytes})"
    run(sys.executable, "-c", writing, root)
    source, size = root / "hf", sum(path.stat().st_size for path in (root / "hf").iterdir())
    imports = run(sys.executable, "-c", "import twinkle_mcore.cli, twinkle_mcore.convert").peak
    start_up = convert(root / "tiny", root / "tiny-megatron", "megatron").seconds
    prepare_cache(source, cold)
    copy = run("cp", "-r", "--reflink=never", source, root / "copy").seconds
    flush = run("sync", *(root / "copy").iterdir()).seconds
    shutil.rmtree(root / "copy")
    print(f"{size / 1e9:.1f} GB, {'cold' if cold else 'warm'} cache, largest tensor {LARGEST_TENSOR / 2**20:.0f} MiB")
    print(f"cp: {copy:.1f} s, and {flush:.1f} s more until it is on the disk, which a conversion waits for")
    print(f"start-up, as a tiny model's conversion: {start_up:.1f} s; imports: {imports / 2**20:.0f} MiB")
    for to in ("megatron", "hf"):
        prepare_cache(source, cold)
        cost = convert(source, root / f"to-{to}", to)
        print(
            f"--to {to}: {cost.seconds:.1f} s (2 x cp + start-up: {2 * copy + start_up:.1f} s), "
            f"{cost.cpu_seconds:.1f} CPU s, peak {(cost.peak - imports) / 2**20:.0f} MiB above the imports"
        )
        shutil.rmtree(source)
        source = root / f"to-{to}"


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--gigabytes", type=float, default=10, help="the model's size; twice that is written at once")
    parser.add_argument("--folder", type=Path, default=Path.cwd(), help="on the disk to measure")
    parser.add_argument("--cold", action="store_true", help="drop each source from the page cache first")
    options = parser.parse_args()
    if shutil.disk_usage(options.folder).free < 2.2e9 * max(1, options.gigabytes):
        parser.error(f"{options.folder} has too little free space.")
    with tempfile.TemporaryDirectory(dir=options.folder, prefix="convert-benchmark-") as root:
        measure(Path(root), options.gigabytes, options.cold)


if __name__ == "__main__":
    main()
