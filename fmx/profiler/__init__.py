"""Latency, throughput and layer costs."""
