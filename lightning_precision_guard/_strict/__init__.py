"""Strict FP32: regions of code that run in full precision, forward and backward."""
