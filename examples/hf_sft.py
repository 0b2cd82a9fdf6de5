"""Fine-tuning in one call, on columns that a format string joins. Only the text after the marker is learned.

python examples/hf_sft.py [MODEL]
torchrun --nproc_per_node 2 examples/hf_sft.py [MODEL]
"""

import os
import sys

from twinkle_mcore import is_master, train_engine

MODEL = sys.argv[1] if len(sys.argv) > 1 else "EleutherAI/pythia-160m"

minutes = range(61, 317)
folder = train_engine.hf_sft(
    MODEL,
    data={
        "minutes": list(minutes),
        "clock": [f"{total // 60} h {total % 60} min" for total in minutes],
    },
    template="Duration: {minutes} minutes\nOn a clock: {clock}",
    response_template="\nOn a clock:",
    learning_rate=5e-5,
    batch_size=16,
    zero="WORLD_SIZE" in os.environ,
)
if is_master():
    print(f"transformers can load {folder}")
