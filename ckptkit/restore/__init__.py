"""One checkpoint goes back into a live state. `protocol.py` shows every stage of a restore."""
