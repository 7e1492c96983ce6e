"""A save, from top to bottom in `protocol.py`."""
