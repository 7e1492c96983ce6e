"""Turning one kind of checkpoint into another: `ckptkit export` and `ckptkit import`."""
