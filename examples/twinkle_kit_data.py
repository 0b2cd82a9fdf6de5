"""twinkle-kit's own Dataset, template and DataLoader, feeding our model. docs/frontends.md says how to install it.

python examples/twinkle_kit_data.py [MODEL]
torchrun --nproc_per_node 2 examples/twinkle_kit_data.py [MODEL]
"""

import sys
from pathlib import Path

from peft import LoraConfig
from twinkle.dataloader import DataLoader
from twinkle.dataset import Dataset, DatasetMeta

from twinkle_mcore import get_logger
from twinkle_mcore.model import MegatronModel
from twinkle_mcore.runtime.hub import resolve_model

MODEL = sys.argv[1] if len(sys.argv) > 1 else "HuggingFaceTB/SmolLM2-135M-Instruct"

model = MegatronModel(MODEL)
model.add_adapter_to_model("default", LoraConfig(r=8, lora_alpha=32, target_modules="all-linear"))
model.set_optimizer("AdamW", lr=5e-4)

chats = Dataset(DatasetMeta(str(Path(__file__).with_name("sample.jsonl"))))
chats.set_template("Template", model_id=str(resolve_model(MODEL)))  # given a bare id, it would ask ModelScope
chats.encode()

# Its loader takes our mesh, and gives each data rank its share of a batch.
for batch in DataLoader(chats, batch_size=8, device_mesh=model.device_mesh):
    loss = model.forward_backward(inputs=batch)["loss"]
    model.clip_grad_and_step()
    get_logger().info("loss %.4f", loss)

model.save("twinkle-kit")
