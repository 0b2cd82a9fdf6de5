"""A plain PyTorch loop: a Hugging Face tokenizer and collator and torch's DataLoader, with our model as the engine.

python examples/torch_loop.py [MODEL]
torchrun --nproc_per_node 2 examples/torch_loop.py [MODEL]
"""

import json
import sys
from pathlib import Path

from peft import LoraConfig
from torch.utils.data import DataLoader, DistributedSampler
from transformers import AutoTokenizer, DataCollatorForSeq2Seq

from twinkle_mcore import get_logger
from twinkle_mcore.model import MegatronModel

MODEL = sys.argv[1] if len(sys.argv) > 1 else "HuggingFaceTB/SmolLM2-135M-Instruct"

tokenizer = AutoTokenizer.from_pretrained(MODEL)
tokenizer.pad_token = tokenizer.pad_token or tokenizer.eos_token


def encode(messages):
    """Hugging Face's form: the labels are the ids, with -100 on the prompt, and are not shifted."""
    ids = tokenizer.apply_chat_template(messages, return_dict=False)
    prompt = tokenizer.apply_chat_template(messages[:-1], add_generation_prompt=True, return_dict=False)
    return {"input_ids": ids, "labels": [-100] * len(prompt) + ids[len(prompt) :]}


lines = Path(__file__).with_name("sample.jsonl").read_text(encoding="utf-8").splitlines()
rows = [encode(json.loads(line)["messages"]) for line in lines]

model = MegatronModel(MODEL)
model.add_adapter_to_model("default", LoraConfig(r=8, lora_alpha=32, target_modules="all-linear"))
model.set_optimizer("AdamW", lr=5e-4)

# Split by data rank, not by process: the ranks that share one copy of the model need the same rows.
mesh = model.device_mesh
sampler = DistributedSampler(rows, num_replicas=mesh.data_world_size, rank=mesh.data_rank)
loader = DataLoader(rows, batch_size=8, sampler=sampler, collate_fn=DataCollatorForSeq2Seq(tokenizer))

for batch in loader:
    # The padding is removed before the model runs, so it costs nothing.
    loss = model.forward_backward(inputs=batch, labels_shifted=False)["loss"]
    model.clip_grad_and_step()
    get_logger().info("loss %.4f", loss)

model.save("torch-loop")
