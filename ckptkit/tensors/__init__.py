"""Tensors to file bytes and back, a block at a time, with no copy of a whole tensor."""
