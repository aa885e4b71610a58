"""The data of `meshwright train`, from files to rows of tokens, in memory that does not grow with them.

In the order that data flows: `sources`, `readers` and `tables`, `records`, `rendering`, `packing`, `storage`.
"""
