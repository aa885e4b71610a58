"""The data loader, and the ways in which a batch reaches a rank."""
