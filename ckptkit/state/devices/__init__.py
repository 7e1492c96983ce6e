"""Tensors as they lie in the memory of their devices."""
