"""Any tool's checkpoints seen from outside, ckptkit's among them, and `verify`. It imports no torch."""
