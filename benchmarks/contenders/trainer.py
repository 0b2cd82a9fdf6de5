"""TRL's trainers, on samples that are already encoded."""

import tempfile
from functools import partial
from itertools import batched
from typing import Any

from benchmarks.contenders.models import load_base, lora_config
from benchmarks.workload import (
    DEVICE,
    DPO_BETA,
    DTYPE,
    LEARNING_RATE,
    WEIGHT_DECAY,
    Meter,
    Result,
    Sample,
    Workload,
    count_labels,
)
from twinkle_mcore.data_format import IGNORE_INDEX
from twinkle_mcore.runtime.device import keep_freed_host_memory


def trl_trainer(workload: Workload, *, tuned: bool) -> Result:
    """With its defaults; or without recompute, one row a micro-batch, and adapters in the base's dtype."""
    from datasets import Dataset
    from transformers import TrainerCallback
    from trl import DPOConfig, DPOTrainer, SFTConfig, SFTTrainer

    if tuned:
        keep_freed_host_memory()
    meter = Meter(workload)

    class ReportSteps(TrainerCallback):
        def on_log(self, args: Any, state: Any, control: Any, logs: Any = None, **_: Any) -> None:
            if (loss := logs.get("loss", logs.get("eval_loss"))) is not None:
                meter.step_done(float(loss))

    class EncodedDPOTrainer(DPOTrainer):
        def _prepare_dataset(self, dataset: Any, *_: Any, **__: Any) -> Any:
            return dataset

    samples = [sample for step in workload.steps for sample in step]
    if workload.task == "dpo":
        trainer_class, config_class = EncodedDPOTrainer, partial(DPOConfig, beta=DPO_BETA)
        rows = [_pair(*pair) for pair in batched(samples, 2)]
    else:
        trainer_class, config_class = SFTTrainer, partial(SFTConfig, dataset_kwargs={"skip_prepare_dataset": True})
        rows = [{"input_ids": s["input_ids"], "labels": [IGNORE_INDEX, *s["labels"][:-1]]} for s in samples]
    step_rows = len(rows) // len(workload.steps)
    batching: dict[str, Any] = {"per_device_train_batch_size": step_rows // workload.ranks}
    if tuned:
        batching = {
            "per_device_train_batch_size": 1,
            "gradient_accumulation_steps": step_rows // workload.ranks,
            "gradient_checkpointing": False,
        }
    with tempfile.TemporaryDirectory() as output:
        config = config_class(
            output_dir=output,
            max_steps=len(workload.steps),
            learning_rate=LEARNING_RATE,
            lr_scheduler_type="constant",
            weight_decay=WEIGHT_DECAY,
            train_sampling_strategy="sequential",
            max_length=None,
            bf16=DTYPE.itemsize == 2,
            use_cpu=DEVICE.type == "cpu",
            logging_steps=1,
            save_strategy="no",
            report_to="none",
            disable_tqdm=True,
            **batching,
        )
        trainer = trainer_class(
            model=load_base(workload),
            args=config,
            train_dataset=Dataset.from_list(rows),
            processing_class=_tokenizer(),
            peft_config=lora_config(workload),
            callbacks=[ReportSteps()],
        )
        for weight in trainer.model.parameters() if tuned else ():  # PEFT makes adapters fp32, which is slower
            weight.data = weight.data.to(DTYPE)
        if workload.task == "eval":
            for step in batched(rows, step_rows):
                trainer.evaluate(Dataset.from_list(list(step)))
        else:
            trainer.train()
    return meter.result()


def _tokenizer() -> Any:
    """TRL asks it only which id pads, and models with random weights have none."""
    from tokenizers import Tokenizer, models
    from transformers import PreTrainedTokenizerFast

    words = Tokenizer(models.WordLevel({"<end>": 0}, unk_token="<end>"))
    return PreTrainedTokenizerFast(tokenizer_object=words, eos_token="<end>", pad_token="<end>")


def _pair(chosen: Sample, rejected: Sample) -> Sample:
    start = len(chosen["input_ids"]) - count_labels([chosen])
    answers = {"chosen_ids": chosen["input_ids"][start:], "rejected_ids": rejected["input_ids"][start:]}
    return {"prompt_ids": chosen["input_ids"][:start], **answers}
