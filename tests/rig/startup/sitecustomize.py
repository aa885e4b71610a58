"""Python runs this file at startup when its folder is on the path. It installs the rig with torch."""

import importlib.machinery
import sys

# A module, and the function of tests/rig/install.py to call once it is imported.
_AFTER = {"torch": "install", "meshwright.training.calibration": "shrink_calibration"}


class _Finder:
    def find_spec(self, name, path=None, target=None):
        if name not in _AFTER:
            return None
        spec = importlib.machinery.PathFinder.find_spec(name, path)
        execute = spec.loader.exec_module

        def exec_module(module):
            # Torch looks for CUDA's hooks only once, so they must be there first.
            importlib.import_module("tests.rig.native")
            execute(module)
            getattr(importlib.import_module("tests.rig.install"), _AFTER[name])()

        spec.loader.exec_module = exec_module
        return spec


sys.meta_path.insert(0, _Finder())
