"""`python -m tests.rig ARGUMENTS` is `python ARGUMENTS` on the rig."""

import os
import sys

from tests.rig import environment

os.execve(sys.executable, [sys.executable, *sys.argv[1:]], environment())
