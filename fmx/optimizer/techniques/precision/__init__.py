"""Lower precision: INT8 and FP16."""
