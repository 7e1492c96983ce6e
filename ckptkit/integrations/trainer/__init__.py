"""`attach` for Hugging Face's Trainer and its subclasses."""
