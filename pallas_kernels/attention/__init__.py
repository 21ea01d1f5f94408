"""Sparse attention, forward and backward."""
