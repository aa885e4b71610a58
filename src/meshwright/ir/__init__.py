"""Meshes, layouts and programs, as plain data."""
