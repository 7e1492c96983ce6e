"""Comparing two checkpoints of any kind, a few tensors at a time."""
