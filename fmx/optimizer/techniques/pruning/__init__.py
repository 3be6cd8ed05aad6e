"""Removing channels with no training: choose them by statistics, then refit the weights by least squares."""
