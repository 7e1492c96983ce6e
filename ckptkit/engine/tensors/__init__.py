"""Tensors to a file's blocks and back."""
