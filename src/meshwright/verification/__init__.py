"""Checks a plan, or a sharding rule, against one device, with all ranks simulated in this process."""
