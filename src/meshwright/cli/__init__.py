"""The `meshwright` command line: its commands, their flags and their output."""
