"""The training loop and a run's folder, shared by `twinkle-mcore train` and `train_engine.hf_sft`."""
