"""Turns rank programs into Python functions and runs them, in a real job or in the simulator."""
