"""From PyTorch to a verified model file."""
