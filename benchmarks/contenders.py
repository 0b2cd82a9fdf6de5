"""The trainers that are compared. Each takes a workload and returns its measurements.

All train base weights of one dtype with LoRA on every linear layer and expert, by AdamW at a constant rate with
gradients clipped to 1. Each imports its own libraries, so that none is charged for another's memory.
"""

import tempfile
from collections.abc import Callable
from functools import partial
from itertools import batched
from typing import Any

import torch
import torch.nn.functional as F
from torch.nn.utils.rnn import pad_sequence

from benchmarks.workload import DEVICE, DTYPE, WARM_UP_STEPS, Meter, Sample, Workload, count_labels, now
from twinkle_kernels.bench import liger
from twinkle_mcore.data_format import IGNORE_INDEX

Result = dict[str, Any]
_WEIGHT_DECAY = 0.01


def twinkle(workload: Workload, *, cuda_graphs: bool = False) -> Result:
    """This project, through its public API with default settings."""
    from twinkle_mcore.model import MegatronModel

    model = MegatronModel(workload.model_folder, cuda_graphs=cuda_graphs)
    model.add_adapter_to_model("default", _lora_config(workload))
    model.set_optimizer("AdamW", lr=workload.learning_rate)
    if workload.dpo_beta:
        model.set_loss("DPOLoss", beta=workload.dpo_beta)
    meter = Meter(workload)
    for samples in workload.steps:
        keywords: dict[str, Any] = {}
        if workload.dpo_beta:
            keywords["ref_outputs"] = model.forward_only(inputs=samples, disable_lora=True)
        loss = model.forward_backward(inputs=samples, **keywords)["loss"]
        model.clip_grad_and_step()
        meter.step_done(loss)
    return meter.result()


def trl_trainer(workload: Workload, *, tuned: bool) -> Result:
    """TRL's SFTTrainer or DPOTrainer: with its defaults, or without recompute and with small micro-batches."""
    from datasets import Dataset
    from transformers import TrainerCallback
    from trl import DPOConfig, DPOTrainer, SFTConfig, SFTTrainer

    meter = Meter(workload)

    class ReportSteps(TrainerCallback):
        def on_log(self, args: Any, state: Any, control: Any, logs: Any = None, **_: Any) -> None:
            if "loss" in logs:
                meter.step_done(float(logs["loss"]))

    class EncodedDPOTrainer(DPOTrainer):
        def _prepare_dataset(self, dataset: Any, *_: Any, **__: Any) -> Any:
            return dataset

    samples = [sample for step in workload.steps for sample in step]
    kinds: tuple[Any, Any] = SFTTrainer, partial(SFTConfig, dataset_kwargs={"skip_prepare_dataset": True})
    rows, micro_batch = [{"input_ids": sample["input_ids"], "labels": _unshifted(sample)} for sample in samples], 1
    if workload.dpo_beta:
        kinds = EncodedDPOTrainer, partial(DPOConfig, beta=workload.dpo_beta)
        rows, micro_batch = [_trl_pair(*pair) for pair in batched(samples, 2)], workload.peer_batch
    (trainer_class, config_class), batch_size = kinds, len(rows) // len(workload.steps)
    batching: dict[str, Any] = {"per_device_train_batch_size": batch_size}
    if tuned:
        batching = {
            "per_device_train_batch_size": micro_batch,
            "gradient_accumulation_steps": batch_size // micro_batch,
            "gradient_checkpointing": False,
        }
    with tempfile.TemporaryDirectory() as output:
        config = config_class(
            output_dir=output,
            max_steps=len(workload.steps),
            learning_rate=workload.learning_rate,
            lr_scheduler_type="constant",
            weight_decay=_WEIGHT_DECAY,
            train_sampling_strategy="sequential",
            max_length=None,
            bf16=torch.bfloat16 == DTYPE,
            use_cpu=DEVICE.type == "cpu",
            logging_steps=1,
            save_strategy="no",
            report_to="none",
            disable_tqdm=True,
            **batching,
        )
        trainer = trainer_class(
            model=_load(workload),
            args=config,
            train_dataset=Dataset.from_list(rows),
            peft_config=_lora_config(workload),
            callbacks=[ReportSteps()],
        )
        if tuned and workload.dpo_beta:
            for weight in trainer.model.parameters():  # PEFT makes adapters fp32, which is slower
                weight.data = weight.data.to(DTYPE)
        trainer.train()
    return meter.result()


def padded_loop(workload: Workload) -> Result:
    """The loop that most tutorials show: transformers and PEFT on one padded batch."""
    model = _load_with_lora(workload, narrow_adapters=False)

    def backward(samples: list[Sample]) -> torch.Tensor:
        loss = model(
            input_ids=_padded([sample["input_ids"] for sample in samples], 0),
            attention_mask=_padded([[1] * len(sample["input_ids"]) for sample in samples], 0),
            labels=_padded([_unshifted(sample) for sample in samples], IGNORE_INDEX),
            use_cache=False,
        ).loss
        loss.backward()
        return loss.detach()

    return _train(workload, model, backward)


def tuned_peer(workload: Workload) -> Result:
    """transformers and PEFT, in micro-batches, with the head on labelled rows only and adapters in the base's dtype."""
    model = _load_with_lora(workload, narrow_adapters=True)
    return _train(workload, model, partial(_backward_in_batches, model, workload.peer_batch, _plain_loss))


def liger_peer(workload: Workload) -> Result:
    """The tuned peer with Liger's RMS norm, SwiGLU, RoPE and fused cross-entropy, the last in wide chunks."""
    fused_loss = partial(liger.cross_entropy, reduction="sum", wide=True)
    model = _load_with_lora(workload, narrow_adapters=True, with_liger=True)
    return _train(workload, model, partial(_backward_in_batches, model, workload.peer_batch, fused_loss))


def compiled_peer(workload: Workload) -> Result:
    """The tuned peer with torch.compile on each layer."""
    from torch._dynamo.utils import counters

    model = _load_with_lora(workload, narrow_adapters=True)
    for layer in model.get_decoder().layers:
        layer.compile(dynamic=True)
    initial = {name: weight.detach().clone() for name, weight in model.named_parameters() if weight.requires_grad}
    graphs_after_step: list[int] = []

    def backward(samples: list[Sample]) -> torch.Tensor:
        loss = _backward_in_batches(model, workload.peer_batch, _plain_loss, samples)
        graphs_after_step.append(counters["stats"]["unique_graphs"])
        return loss

    result = _train(workload, model, backward)
    if graphs_after_step[-1] == graphs_after_step[WARM_UP_STEPS - 1]:
        return result
    # A new length needed a new graph while the clock ran. Now that all exist, train again from the start.
    model.load_state_dict(initial, strict=False)
    with torch.compiler.set_stance("fail_on_recompile"):
        return _train(workload, model, backward)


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
    # Two operations per weight and token, once for the output and once for the input's gradient.
    work = 4 * (layer_weights * workload.distinct_timed_tokens + head_weights * count_labels(workload.timed_samples))
    rate = max(map(_matmul_rate, (4096, 8192) if DEVICE.type == "cuda" else (1024, 2048)))
    return {"tokens_per_second": workload.timed_tokens * rate / work, "gflops": rate / 1e9}


CONTENDERS: dict[str, Callable[[Workload], Result]] = {
    "trl-defaults": partial(trl_trainer, tuned=False),
    "trl-tuned": partial(trl_trainer, tuned=True),
    "padded-loop": padded_loop,
    "tuned-peer": tuned_peer,
    "compiled-peer": compiled_peer,
    "liger-peer": liger_peer,
    "twinkle-mcore": twinkle,
    "twinkle-graphs": partial(twinkle, cuda_graphs=True),
    "matmul-limit": matmul_limit,
}


def _lora_config(workload: Workload) -> Any:
    from peft import LoraConfig

    experts = ["experts.gate_up_proj", "experts.down_proj"] if workload.peer_experts else None
    sizes: dict[str, Any] = {"r": workload.lora_rank, "lora_alpha": workload.lora_alpha}
    return LoraConfig(**sizes, target_modules="all-linear", target_parameters=experts, task_type="CAUSAL_LM")


def _load(workload: Workload, *, with_liger: bool = False) -> Any:
    if with_liger:
        from liger_kernel.transformers import AutoLigerKernelForCausalLM as AutoModel
    else:
        from transformers import AutoModelForCausalLM as AutoModel

    options = {"experts_implementation": workload.peer_experts} if workload.peer_experts else {}
    return AutoModel.from_pretrained(workload.model_folder, dtype=DTYPE, **options).to(DEVICE)


def _load_with_lora(workload: Workload, *, narrow_adapters: bool, with_liger: bool = False) -> Any:
    from peft import get_peft_model

    base = _load(workload, with_liger=with_liger)
    return get_peft_model(base, _lora_config(workload), autocast_adapter_dtype=not narrow_adapters).train()


def _unshifted(sample: Sample) -> list[int]:
    """Labels as transformers takes them, aligned with the inputs."""
    return [IGNORE_INDEX, *sample["labels"][:-1]]


def _trl_pair(chosen: Sample, rejected: Sample) -> Sample:
    start = len(chosen["input_ids"]) - count_labels([chosen])
    answers = {"chosen_ids": chosen["input_ids"][start:], "rejected_ids": rejected["input_ids"][start:]}
    return {"prompt_ids": chosen["input_ids"][:start], **answers}


def _padded(rows: list[list[int]], filler: int, device: torch.device = DEVICE) -> torch.Tensor:
    padded = pad_sequence([torch.tensor(row) for row in rows], batch_first=True, padding_value=filler)
    return padded.to(device, non_blocking=True)


def _plain_loss(hidden: torch.Tensor, head: torch.Tensor, targets: torch.Tensor) -> torch.Tensor:
    return F.cross_entropy(F.linear(hidden, head).float(), targets, reduction="sum")


def _backward_in_batches(
    model: Any, batch_size: int, summed_loss: Callable[..., torch.Tensor], samples: list[Sample]
) -> torch.Tensor:
    decoder, head = model.get_decoder(), model.get_output_embeddings()
    label_count, divisor = count_labels(samples), getattr(model.config, "logits_scaling", 1)
    total = torch.zeros((), device=DEVICE)
    for batch in batched(sorted(samples, key=lambda sample: len(sample["labels"])), batch_size):
        # On the host, so that the device is not waited for.
        labels = _padded([sample["labels"] for sample in batch], IGNORE_INDEX, torch.device("cpu")).flatten()
        rows = (labels != IGNORE_INDEX).nonzero()[:, 0]
        targets, rows = (tensor.to(DEVICE, non_blocking=True) for tensor in (labels[rows], rows))
        # No labelled token sees padding on its right, and without a mask attention takes its fastest kernel.
        ids = _padded([sample["input_ids"] for sample in batch], 0)
        hidden = decoder(input_ids=ids, use_cache=False).last_hidden_state.flatten(0, 1)
        hidden = hidden[rows] if divisor == 1 else hidden[rows] / divisor
        loss = summed_loss(hidden, head.weight, targets) / label_count
        loss.backward()
        total += loss.detach()
    return total


def _train(workload: Workload, model: Any, backward: Callable[[list[Sample]], torch.Tensor]) -> Result:
    weights = [weight for weight in model.parameters() if weight.requires_grad]
    optimizer = torch.optim.AdamW(weights, lr=workload.learning_rate, weight_decay=_WEIGHT_DECAY, fused=True)
    meter = Meter(workload)
    for samples in workload.steps:
        loss = backward(samples)
        torch.nn.utils.clip_grad_norm_(weights, 1.0, foreach=True)
        optimizer.step()
        optimizer.zero_grad()
        meter.step_done(loss.item())
    return meter.result()


def _matmul_rate(size: int) -> float:
    """The best of several square products, in operations a second."""
    left, right = torch.randn(2, size, size, dtype=DTYPE, device=DEVICE)
    seconds = []
    for _ in range(10):
        start = now()
        F.linear(left, right)
        seconds.append(now() - start)
    return 2 * size**3 / min(seconds)
