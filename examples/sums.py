"""GRPO on small sums. Run as a script, this file prints the data; its function `correct` is the reward.

python examples/sums.py > sums.jsonl
twinkle-mcore train --config examples/sums.yaml
"""

import json
import re
from itertools import product


def correct(trajectories: list[dict], ground_truths: list[str]) -> list[float]:
    """1 if the last number in the completion is the sum."""
    numbers = [re.findall(r"\d+", trajectory["messages"][-1]["content"]) for trajectory in trajectories]
    return [float(found[-1:] == [truth]) for found, truth in zip(numbers, ground_truths, strict=True)]


if __name__ == "__main__":
    for first, second in product(range(1, 16), repeat=2):
        print(json.dumps({"question": f"What is {first} + {second}?", "answer": str(first + second)}))
