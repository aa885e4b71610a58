"""What a captured program assumes of the Python around it, and the checks that it still holds."""
