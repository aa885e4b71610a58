"""The cost model: the time and memory of kernels, collectives, parameters and sequences of ops."""
