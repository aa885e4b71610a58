"""Predicted time and memory."""
