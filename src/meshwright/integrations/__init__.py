"""Puts a parallel model under other libraries' trainers, where they would put DDP."""
