"""The peers' models, and their micro-batches."""

from typing import Any

from benchmarks.workload import DEVICE, DTYPE, LORA_ALPHA, LORA_RANK, Sample, Workload, length


def lora_config(workload: Workload) -> Any:
    from peft import LoraConfig

    if workload.task == "full":
        return None
    experts = ["experts.gate_up_proj", "experts.down_proj"] if workload.has_experts else None
    sizes: dict[str, Any] = {"r": LORA_RANK, "lora_alpha": LORA_ALPHA}
    return LoraConfig(**sizes, target_modules="all-linear", target_parameters=experts, task_type="CAUSAL_LM")


def load_base(workload: Workload, *, with_liger: bool = False) -> Any:
    if with_liger:
        from liger_kernel.transformers import AutoLigerKernelForCausalLM as AutoModel
    else:
        from transformers import AutoModelForCausalLM as AutoModel

    options = {"experts_implementation": "grouped_mm"} if workload.has_experts else {}
    return AutoModel.from_pretrained(workload.model_folder, dtype=DTYPE, **options).to(DEVICE)


def micro_batches(samples: list[Sample], tokens: int) -> list[list[Sample]]:
    """Samples of like length together, and as many as fit in `tokens` once padded."""
    batches: list[list[Sample]] = []
    for sample in sorted(samples, key=length):
        if not batches or (len(batches[-1]) + 1) * length(sample) > tokens:
            batches.append([])
        batches[-1].append(sample)
    return batches
