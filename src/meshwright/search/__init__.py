"""Chooses what the user left open, for the shortest step that fits."""
