"""A captured state as the files of one checkpoint, and back."""
