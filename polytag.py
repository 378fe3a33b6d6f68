"""Makes `import polytag` find this checkout, whatever its folder's name. It is not installed."""

import importlib.util
import os
import sys

_path = os.path.join(os.path.dirname(os.path.abspath(__file__)), "__init__.py")
_spec = importlib.util.spec_from_file_location("polytag", _path)
assert _spec and _spec.loader
_package = sys.modules["polytag"] = importlib.util.module_from_spec(_spec)
_spec.loader.exec_module(_package)

if __name__ == "__main__":
    sys.exit(_package.main())
