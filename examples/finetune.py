"""LoRA through the Python API. Alone it trains on one device; under torchrun, on the mesh below.

python examples/finetune.py [MODEL]
"""

import sys
from pathlib import Path

from peft import LoraConfig

import twinkle_mcore
from twinkle_mcore.dataloader import DataLoader
from twinkle_mcore.dataset import Dataset, DatasetMeta
from twinkle_mcore.model import MegatronModel

MODEL = sys.argv[1] if len(sys.argv) > 1 else "HuggingFaceTB/SmolLM2-135M-Instruct"

# This line alone decides how the job is split: add tp_size, pp_size, cp_size or fsdp_size.
mesh = twinkle_mcore.DeviceMesh.from_sizes(dp_size=None)
twinkle_mcore.initialize(global_device_mesh=mesh)

chats = Dataset(DatasetMeta(str(Path(__file__).with_name("sample.jsonl"))))
chats.set_template("Template", model_id=MODEL)
chats.encode()
loader = DataLoader(chats, batch_size=8, shuffle=True)

model = MegatronModel(MODEL)
model.add_adapter_to_model("persona", LoraConfig(r=8, lora_alpha=32, target_modules="all-linear"))
model.set_optimizer("AdamW", lr=5e-4)
model.set_lr_scheduler("LinearWarmupScheduler", num_warmup_steps=0, num_training_steps=len(loader))

for batch in loader:
    loss = model.forward_backward(inputs=batch)["loss"]
    model.clip_grad_and_step()
    twinkle_mcore.get_logger().info("loss %.4f", loss)

model.save("persona")
