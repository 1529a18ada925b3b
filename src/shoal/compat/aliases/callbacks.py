"""The base classes that older FabricModel scripts import, unless the user has such a module."""

import sys
from importlib.machinery import PathFinder
from importlib.util import module_from_spec
from pathlib import Path

_elsewhere = [entry for entry in sys.path if Path(entry) != Path(__file__).parent]
if _own := PathFinder.find_spec(__name__, _elsewhere):
    sys.modules[__name__] = module_from_spec(_own)
    _own.loader.exec_module(sys.modules[__name__])
else:
    from shoal.notebook import Callback, LoggerCallback

    __all__ = ["Callback", "LoggerCallback"]
