"""Training: the loop, and the helpers that make it converge in few epochs."""
