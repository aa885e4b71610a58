"""Guards: what a captured program assumes of the Python around it, and checks that it still holds."""
