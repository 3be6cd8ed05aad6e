"""Measuring speed. The benchmarks and the optimizer use the same timing code."""
