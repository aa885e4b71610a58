"""Models of the time that a collective takes."""
