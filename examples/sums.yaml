# From the root of the repository, after `python examples/sums.py > sums.jsonl`.
task: grpo
model: HuggingFaceTB/SmolLM2-135M-Instruct
data: sums.jsonl
output: output/sums
reward: examples/sums.py:correct
steps: 50
batch_size: 4
num_generations: 8
max_completion_length: 16
lr: 2e-4
hold_out: 64
eval_every: 10
