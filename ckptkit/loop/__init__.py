"""The job behind every training loop: when to save, and when to stop."""
