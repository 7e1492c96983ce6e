"""Data loaders that resume at the next batch."""
