"""Only the data modules: pack chats into rows of 512 tokens for a training loop of your own.

python examples/packing.py [MODEL]
"""

import sys
from pathlib import Path

from twinkle_mcore.dataloader import DataLoader
from twinkle_mcore.dataset import DatasetMeta, PackingDataset

MODEL = sys.argv[1] if len(sys.argv) > 1 else "HuggingFaceTB/SmolLM2-135M-Instruct"

chats = PackingDataset(DatasetMeta(Path(__file__).with_name("sample.jsonl")))
chats.set_template("Template", model_id=MODEL, max_length=512, truncation_strategy="split")
chats.encode()
chats.pack_dataset()

for step, batch in enumerate(DataLoader(chats, batch_size=4, shuffle=True), 1):
    # Your model must keep attention inside a sample, which begins wherever position_ids is 0.
    samples = sum(row["position_ids"].count(0) for row in batch)
    print(f"step {step}: {samples} samples in rows of {[len(row['input_ids']) for row in batch]} tokens")
