"""Saving and restoring a state, on every rank."""
