"""PyTorch architectures and checkpoints."""
