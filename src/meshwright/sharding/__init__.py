"""From hints to layouts, and from layouts to the program that a rank runs."""
