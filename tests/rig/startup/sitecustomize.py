"""Python runs this file at startup when its folder is on the path. It installs the rig with torch."""

import importlib.machinery
import sys


class _AroundTorch:
    def find_spec(self, name, path=None, target=None):
        if name != "torch":
            return None
        spec = importlib.machinery.PathFinder.find_spec(name)
        import_torch = spec.loader.exec_module

        def exec_module(module):
            sys.meta_path.remove(self)
            # Torch looks for CUDA's hooks only once, so they must be there first.
            importlib.import_module("tests.rig.native")
            import_torch(module)
            importlib.import_module("tests.rig.install").install()

        spec.loader.exec_module = exec_module
        return spec


sys.meta_path.insert(0, _AroundTorch())
