"""A second place for a run, which threads keep up to date while training goes on."""
