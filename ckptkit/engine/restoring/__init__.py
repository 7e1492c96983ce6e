"""A restore, from top to bottom in `restorer.py`."""
