"""Capture: runs the model and real autograd on tensors that have no data, and records each op as IR.

Start at `trace.capture`. `recorder.py` holds the dispatch mode that does the recording.
"""
