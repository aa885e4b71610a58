"""Mixture-of-experts layers: sending tokens to their experts, and the experts' matmuls."""
