"""The job and its ranks: process groups, faults, collectives, and resharding of real tensors."""
