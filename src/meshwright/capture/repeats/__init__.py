"""Captures a repeated block once, and copies it for the later ones."""
