"""`model.loader`, by which each rank reads only its own rows of a batch, and the `corpus` of `train`."""
