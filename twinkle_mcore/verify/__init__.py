"""Compare this backend with one-process Hugging Face + PEFT. The tests and `twinkle-mcore verify` share it."""
