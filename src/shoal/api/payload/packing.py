"""The sender's side."""

import contextlib
import inspect
import io
import linecache
import marshal
import sys
import sysconfig
from collections.abc import Callable, Iterator, Mapping
from pathlib import Path
from types import CodeType, ModuleType, SimpleNamespace

import cloudpickle
import msgspec
import torch

from shoal.api.payload.header import Header, this_python
from shoal.errors import UsageError

_DEEPEST = 12


def pack(
    call: Callable[[], object], parts: Mapping[str, object], *, with_local_modules: bool
) -> bytes:
    """`parts` are what `call` is made of, under the names by which the user knows them."""
    with _by_value(_local_modules() if with_local_modules else []):
        try:
            body = _dumps(call, files := set[str]())
        except Exception as error:  # Each object has its own way to refuse.
            path, culprit = _blame(list(parts.items()), [], set()) or (["the function"], call)
            raise UsageError(
                f"cannot send {' -> '.join(path)}, a {type(culprit).__name__}, to the workers "
                f"({error}); make it inside the function that uses it"
            ) from error
    path = [str(Path(entry).absolute()) for entry in sys.path if not _is_installed(Path(entry))]
    cells = {name: linecache.getlines(name) for name in files}
    return msgspec.json.encode(Header(this_python(), path, cells)) + b"\n" + body


def _dumps(value: object, files: set[str] | None = None) -> bytes:
    """Unlike a plain pickle, this keeps tensors that share memory so, and loads without a GPU.
    `files` gets the name of each file or cell that code came from."""

    class Pickler(cloudpickle.Pickler):  # type: ignore[misc]
        def reducer_override(self, obj: object) -> object:
            if not isinstance(obj, CodeType):
                return super().reducer_override(obj)
            # cloudpickle would drop that name, and tracebacks their lines.
            (set() if files is None else files).add(obj.co_filename)
            return marshal.loads, (marshal.dumps(obj),)

    module = SimpleNamespace(__name__="cloudpickle", Pickler=Pickler, dump=cloudpickle.dump)
    torch.save(value, file := io.BytesIO(), pickle_module=module, pickle_protocol=4)
    return file.getvalue()


def _blame(
    parts: list[tuple[str, object]], path: list[str], seen: set[int]
) -> tuple[list[str], object] | None:
    """The innermost part that cannot be sent, and the way to it."""
    for name, value in parts:
        if id(value) in seen or len(path) > _DEEPEST:
            continue
        seen.add(id(value))
        try:
            _dumps(value)
        except Exception:
            return _blame(_parts_of(value), [*path, name], seen) or ([*path, name], value)
    return None


def _parts_of(value: object) -> list[tuple[str, object]]:
    if inspect.isfunction(value):
        with contextlib.suppress(ValueError):
            used = inspect.getclosurevars(value)
            defaults = [("a default argument", default) for default in value.__defaults__ or ()]
            return [*used.nonlocals.items(), *used.globals.items(), *defaults]
    if isinstance(value, dict):
        return [(f"[{key!r}]", item) for key, item in value.items()]
    if isinstance(value, list | tuple):
        return [(f"[{index}]", item) for index, item in enumerate(value)]
    if isinstance(value, torch.nn.Module):
        return [*value.named_children(), *vars(value).items(), (type(value).__name__, type(value))]
    own = [] if isinstance(value, type) else [(type(value).__name__, type(value))]
    return [*getattr(value, "__dict__", {}).items(), *own]


def _local_modules() -> list[ModuleType]:
    """Those beside the notebook, which a pod would not find."""
    files = {
        name: vars(module).get("__file__")
        for name, module in list(sys.modules.items())
        if isinstance(module, ModuleType)
    }
    return [
        sys.modules[name]
        for name, file in files.items()
        if file and Path(file).is_relative_to(Path.cwd()) and not _is_installed(Path(file))
        if name.partition(".")[0] not in ("shoal", "__main__")
        and sys.modules[name].__name__ == name
    ]


def _is_installed(path: Path) -> bool:
    return "-packages" in str(path) or path.is_relative_to(
        Path(sysconfig.get_path("stdlib")).parent
    )


@contextlib.contextmanager
def _by_value(modules: list[ModuleType]) -> Iterator[None]:
    with contextlib.ExitStack() as registered:
        for module in modules:
            cloudpickle.register_pickle_by_value(module)
            registered.callback(cloudpickle.unregister_pickle_by_value, module)
        yield
