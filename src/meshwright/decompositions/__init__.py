"""From PyTorch's ops to the canonical ops that have sharding rules."""
