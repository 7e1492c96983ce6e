"""A run directory: what is in it and in what order, how a checkpoint joins it and leaves it."""
