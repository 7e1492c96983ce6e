"""One training job: its schedule, signals, deadline and ending, and `steps` on top of it."""
