"""Runs before the first line of each Python process of a drill, and redirects that process's writes.

PYTHONPATH brings it in as `sitecustomize`. A shell script often replaces that variable, so PYTHONWARNINGS names this
module too, under its full name.
"""

import importlib.machinery
import importlib.util
import os
import sys

_HERE = os.path.dirname(os.path.abspath(__file__))
_PACKAGE = "_ckptkit_drill"
_OLDEST_PYTHON = (3, 10)


class NeverRaised(Warning):
    """The category that PYTHONWARNINGS names. Python imports this module to find it."""


def _redirect() -> None:
    # Under a name of its own: the script chooses which ckptkit it imports, and a helper's Python may have none.
    spec = importlib.util.spec_from_file_location(_PACKAGE, os.path.join(_HERE, os.pardir, "inside", "__init__.py"))
    assert spec is not None
    sys.modules[_PACKAGE] = importlib.util.module_from_spec(spec)
    importlib.import_module(_PACKAGE + ".start").start()


def _run_the_hidden_sitecustomize() -> None:
    others = [each for each in sys.path if os.path.abspath(each) != _HERE]
    spec = importlib.machinery.PathFinder.find_spec("sitecustomize", others)
    if spec is not None and spec.loader is not None:
        module = sys.modules["sitecustomize"] = importlib.util.module_from_spec(spec)
        spec.loader.exec_module(module)


if "CKPTKIT_DRILL_SCRATCH" in os.environ and _PACKAGE not in sys.modules and sys.version_info >= _OLDEST_PYTHON:
    try:
        _redirect()
    except Exception as error:  # Python would print it, and then run the script for real
        print("ckptkit drill cannot redirect this process's writes:", error, file=sys.stderr, flush=True)
        os._exit(1)
if __name__ == "sitecustomize":
    _run_the_hidden_sitecustomize()
