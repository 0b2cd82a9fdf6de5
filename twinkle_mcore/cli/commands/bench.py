from twinkle_mcore.cli.app import app
from twinkle_mcore.cli.tool_settings import BenchSettings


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
