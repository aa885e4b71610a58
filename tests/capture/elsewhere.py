"""Another Python module, whose settings a model reads through its helpers."""

GAIN = 1.0


def gain():
    return GAIN
