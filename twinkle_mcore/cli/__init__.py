"""The `twinkle-mcore` command. Commands import what they need when they run, so that `--help` is quick."""

import os
import sys
from collections.abc import Sequence
from importlib.metadata import version
from typing import NoReturn

from cyclopts import App, CycloptsError, Parameter

from twinkle_mcore.cli.settings import TrainSettings, VerifySettings
from twinkle_mcore.cli.tool_settings import BenchSettings, DeviceSettings
from twinkle_mcore.runtime import launcher

app = App(
    name="twinkle-mcore",
    help="Train Hugging Face models on Megatron-core.",
    version=lambda: version("twinkle-mcore"),
    default_parameter=Parameter(negative=()),
    result_action="return_value",
)


@app.command
def train(settings: TrainSettings) -> None:
    """Fine-tune a model on chats, with LoRA or whole."""
    from twinkle_mcore.cli.training import run_training

    run_training(settings)


@app.command
def verify(settings: VerifySettings) -> None:
    """Check gradients, resuming and export on this job's mesh against Hugging Face, on a shrunken model."""
    from twinkle_mcore.cli.verification import run_verification

    run_verification(settings)


@app.command
def doctor(settings: DeviceSettings | None = None) -> None:
    """Show the device and each op's back end, and check each on a small input."""
    from twinkle_mcore.cli.diagnosis import run_doctor

    run_doctor(settings or DeviceSettings())


@app.command
def bench(*op: str, settings: BenchSettings | None = None) -> None:
    """Measure each op's time, memory and error beside eager PyTorch, torch.compile and Liger.

    Parameters
    ----------
    op
        Such as linear_logprobs. By default, all.
    """
    from twinkle_mcore.cli.benchmarking import run_bench

    run_bench(op, settings or BenchSettings())


def main(arguments: Sequence[str] | None = None) -> None:
    try:
        app(arguments, exit_on_error=False, print_error=False)
    except CycloptsError as error:
        _fail(error, status=2)
    except (ValueError, OSError, ImportError) as error:
        if os.environ.get("TWINKLE_MCORE_TRACEBACK"):
            raise
        _fail(error, status=1)


def _fail(error: Exception, status: int) -> NoReturn:
    print(f"error: {' '.join(str(error).split())}", file=sys.stderr, flush=True)
    if launcher.world_size() > 1:
        os._exit(status)  # an orderly shutdown could wait for ranks that are waiting for this one
    sys.exit(status)
