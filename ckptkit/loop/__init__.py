"""The training loop behind `CheckpointManager.steps`: when to save, and when to stop."""
