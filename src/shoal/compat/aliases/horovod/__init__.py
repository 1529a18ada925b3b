"""Makes `horovod` and all below it other names for `shoal.horovod`.

Shoal's launchers put the folder above this one on the path. Nothing else does.
"""

import sys
from importlib import import_module
from importlib.machinery import ModuleSpec
from types import ModuleType

from shoal.horovod import __version__, run

__all__ = ["__version__", "run"]


class _Aliases:
    def find_spec(self, name: str, path: object = None, target: object = None) -> ModuleSpec | None:
        return ModuleSpec(name, self) if name.startswith("horovod.") else None  # type: ignore[arg-type]

    def create_module(self, spec: ModuleSpec) -> None:
        return None

    def exec_module(self, module: ModuleType) -> None:
        name = module.__name__
        try:
            sys.modules[name] = import_module(f"shoal.{name}")
        except ModuleNotFoundError as error:
            if error.name != f"shoal.{name}":
                raise
            message = f"No module named {name!r}: Shoal's Horovod does not have that part"
            raise ModuleNotFoundError(message, name=name) from None


sys.meta_path.insert(0, _Aliases())
