"""PyTorch architectures, checkpoints and training."""
