"""Turns a one-device program into the program that each rank runs on its shards.

`completion` infers every layout from the axes' roles and the hints, `choices` applies what a search chose,
and `partition` writes the rank program, with collectives wherever layouts differ.
"""
