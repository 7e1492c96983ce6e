"""ckptkit beside its peers, interleaved in one run. Start it with `python -m benchmarks`."""
