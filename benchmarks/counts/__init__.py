"""What a training step would cost a GPU, counted on a CPU."""
