"""Rounding to FP8 and FP4, and dequantizing them, inside kernels."""
