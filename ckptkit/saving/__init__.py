"""A live state becomes one checkpoint. `protocol.py` shows every round of a save."""
