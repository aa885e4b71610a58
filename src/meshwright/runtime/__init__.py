"""Runs rank programs: on `torch.distributed`, or all ranks at once in the simulator."""
