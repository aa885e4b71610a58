"""The forward of a parallel model under `per_rank=True`."""
