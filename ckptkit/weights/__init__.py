"""`load_weights`, `export`, `import` and `diff`: one path for ckptkit's checkpoints and for other tools'."""
