"""From one rank program to stages, and from a stage to the tasks that a schedule orders."""
