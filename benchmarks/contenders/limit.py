"""What the hardware allows."""

import torch
import torch.nn.functional as F

from benchmarks.workload import DEVICE, DTYPE, Result, Workload, count_labels, now


def matmul_limit(workload: Workload) -> Result:
    """No trainer: the speed if only the frozen matmuls ran on distinct tokens, at this device's best rate."""
    from transformers import AutoConfig, AutoModelForCausalLM

    with torch.device("meta"):
        model = AutoModelForCausalLM.from_config(AutoConfig.from_pretrained(workload.model_folder))
    layer_weights = sum(m.weight.numel() for m in model.get_decoder().modules() if isinstance(m, torch.nn.Linear))
    for name, weight in model.named_parameters():
        if ".experts." in name:
            layer_weights += weight[0].numel() * model.config.num_experts_per_tok
    head_weights = model.get_output_embeddings().weight.numel()
    # Outputs, then the inputs' gradients, then the weights' gradients or the reference's outputs.
    passes = {"eval": 1, "full": 3, "dpo": 3}.get(workload.task, 2)
    work = (
        2
        * passes
        * (layer_weights * workload.distinct_timed_tokens + head_weights * count_labels(workload.timed_samples))
    )
    rate = max(map(_matmul_rate, (4096, 8192) if DEVICE.type == "cuda" else (1024, 2048)))
    rate *= workload.ranks if DEVICE.type == "cuda" else 1
    return {"tokens_per_second": workload.timed_tokens * rate / work, "gflops": rate / 1e9}


def _matmul_rate(size: int) -> float:
    """The best of several square products, in operations a second."""
    left, right = torch.randn(2, size, size, dtype=DTYPE, device=DEVICE)
    seconds = []
    for _ in range(10):
        start = now()
        F.linear(left, right)
        seconds.append(now() - start)
    return 2 * size**3 / min(seconds)
