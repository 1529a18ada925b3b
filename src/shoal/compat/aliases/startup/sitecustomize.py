"""Installs `shoal.common.spawn.hooks` in a replica's Python, which need not have Shoal."""

import sys
from importlib.machinery import PathFinder
from importlib.util import module_from_spec, spec_from_file_location
from pathlib import Path

_FOLDER = Path(__file__).parent


def _load(spec):
    module = sys.modules[spec.name] = module_from_spec(spec)
    spec.loader.exec_module(module)
    return module


_hooks = _FOLDER.parents[2] / "common/spawn/hooks.py"
_load(spec_from_file_location("_shoal_hooks", _hooks)).install()

# This module hides the user's or the system's own, which must still run.
_hidden = PathFinder.find_spec("sitecustomize", [p for p in sys.path if Path(p) != _FOLDER])
if _hidden and _hidden.loader:
    _load(_hidden)
