"""A run in its places: format, order, commit, retention, copying and repair. It imports no torch."""
