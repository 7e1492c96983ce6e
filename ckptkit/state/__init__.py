"""Live objects to a tree and named tensors, and back. It knows no files."""
