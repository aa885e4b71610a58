"""The plan as plain data, its file, and how it is read off a compiled step."""
