"""Speed and memory against other trainers. Run a workload's module, such as `python -m benchmarks.sft`."""
