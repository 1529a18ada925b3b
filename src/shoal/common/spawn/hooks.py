"""Hooks into torch and the frameworks, for a program that does not call Shoal.

They keep its TCPStore to one address, and tell its agent what kind of program it is. Any Python
that a job starts runs this file, so it imports only the standard library.
"""

from __future__ import annotations

import contextlib
import functools
import json
import os
import socket
import sys
from collections.abc import Callable
from importlib.machinery import ModuleSpec
from pathlib import Path
from types import ModuleType
from typing import Any

VARIABLE = "SHOAL_HOOKS"
"""JSON: the job's `host`, whether it `is_local`, and the `page` that `report` writes to."""
PAGE_SIZE = 4096

_REPLICA_VARIABLE = "SHOAL_REPLICA"
_STORE_PARAMETERS = (
    *("host_name", "port", "world_size", "is_master", "timeout", "wait_for_workers"),
    *("multi_tenant", "master_listen_fd", "use_libuv"),
)
_TRAINER, _LIGHTNING, _FABRIC = "Hugging Face Trainer", "Lightning", "Lightning Fabric"
_ADAPTERS = {
    _TRAINER: "start it with `python -m shoal.transformers --virtual-devices N`",
    _LIGHTNING: "give its Trainer strategy=shoal.lightning.ShoalStrategy(virtual_devices=N)",
    _FABRIC: "write it on Shoal's loop",
}
"""By framework, the line that lets its script be resized in place."""
_DDP = (
    'strategy="ddp", devices=int(os.environ["LOCAL_WORLD_SIZE"]) and '
    'num_nodes=int(os.environ["GROUP_WORLD_SIZE"])'
)
_AT_A_FIXED_SIZE = {
    _TRAINER: "a GPU for each process, or use_cpu=True",
    _LIGHTNING: _DDP,
    _FABRIC: _DDP,
}


def install() -> None:
    if VARIABLE not in os.environ:
        return
    settings, ranks = json.loads(os.environ[VARIABLE]), int(os.environ.get("WORLD_SIZE") or 1)

    def on_torch(module: Any) -> None:
        if store := getattr(module, "TCPStore", None):
            bind_stores(store, settings["host"], is_local=settings["is_local"])

    def on_transformers(module: Any) -> None:
        _guard(module.Trainer, "__init__", _TRAINER)
        _guard(module.Trainer, "train", _TRAINER, lambda trainer: trainer.args.world_size < ranks)

    def on_trainer(module: Any) -> None:
        _guard(module.Trainer, "fit", _LIGHTNING, lambda trainer: trainer.world_size < ranks)

    def on_fabric(module: Any) -> None:
        for method in ("setup", "setup_module"):
            _guard(module.Fabric, method, _FABRIC, lambda fabric: fabric.world_size < ranks)

    patches: dict[str, Callable[[Any], None]] = {
        "torch.distributed": on_torch,
        "transformers.trainer": on_transformers,
        "lightning.pytorch.trainer.trainer": on_trainer,
        "pytorch_lightning.trainer.trainer": on_trainer,
        "lightning.fabric.fabric": on_fabric,
        "lightning_fabric.fabric": on_fabric,
    }
    after_import(patches)


def after_import(patches: dict[str, Callable[[Any], None]]) -> None:
    """Calls each patch with its module, now or once that has been imported."""
    for name in patches.keys() & sys.modules.keys():
        patches.pop(name)(sys.modules[name])
    sys.meta_path.insert(0, _AfterImport(patches))


def report(**facts: object) -> None:
    """Sets fields of the `Traits` that the agent reads."""
    with contextlib.suppress(KeyError, OSError, ValueError):
        pid, fd, label = json.loads(os.environ[VARIABLE])["page"]
        path = f"/proc/{pid}/fd/{fd}"
        if label in os.readlink(path):  # noqa: PTH115 (Path.readlink is not in every Python)
            with Path(path).open("r+b", buffering=0) as page:
                known = json.loads(page.read().rstrip(b"\0") or b"{}")
                os.pwrite(page.fileno(), json.dumps({**known, **facts}).encode(), 0)


def bind_stores(store: Any, host: str, *, is_local: bool) -> None:
    """A TCPStore listens on every interface, unless it is handed a socket."""
    real = store.__init__
    if "master_listen_fd" not in (real.__doc__ or ""):
        return

    def __init__(self: Any, *args: Any, **kwargs: Any) -> None:
        report(waits_for_peers=True)
        kwargs.update(zip(_STORE_PARAMETERS, args))  # noqa: B905
        own = _own_address(kwargs.get("host_name", ""))
        # A host's name may lead to loopback here, and to its real address elsewhere.
        is_vague = own != kwargs.get("host_name") and (own or "").startswith(("127.", "::1"))
        if own and (is_local or is_vague or own in ("0.0.0.0", "::")):
            own = kwargs["host_name"] = host
        if kwargs.get("is_master") and kwargs.get("master_listen_fd") is None:
            # If the port is taken, torch shares this process's own server, or raises.
            with contextlib.suppress(OSError):
                address = own or host, kwargs.get("port", 0)
                family = socket.AF_INET6 if ":" in address[0] else socket.AF_INET
                listener = socket.create_server(address, family=family, backlog=socket.SOMAXCONN)
                kwargs.update(port=listener.getsockname()[1], master_listen_fd=listener.detach())
        real(self, **kwargs)

    store.__init__ = __init__


def _own_address(name: str) -> str | None:
    for family in (socket.AF_INET, socket.AF_INET6):
        with contextlib.suppress(OSError, UnicodeError), socket.socket(family) as probe:
            probe.bind(socket.getaddrinfo(name or "0.0.0.0", 0, family)[0][4])
            return str(probe.getsockname()[0])
    return None


def _guard(
    owner: type, method: str, framework: str, is_apart: Callable[[Any], bool] | None = None
) -> None:
    real = getattr(owner, method)

    @functools.wraps(real)
    def guarded(self: Any, *args: Any, **kwargs: Any) -> Any:
        if _REPLICA_VARIABLE in os.environ:  # Joining the job takes it away.
            if is_apart and is_apart(self):
                refusal = (
                    f"{framework} would run a separate training in each process of this job; "
                    f"{_ADAPTERS[framework]}. At a fixed size it needs "
                    + _AT_A_FIXED_SIZE[framework]
                )
                report(refusal=refusal)
                sys.exit(f"shoal: {refusal}")
            report(framework=framework, cure=_ADAPTERS[framework])
        elif is_apart and (start := sys.modules.get("shoal.training.start")):
            start.refuse_if_idle(f"{framework} knows nothing of that; {_ADAPTERS[framework]}")
        return real(self, *args, **kwargs)

    setattr(owner, method, guarded)


class _AfterImport:
    def __init__(self, patches: dict[str, Callable[[Any], None]]) -> None:
        self._patches = patches

    def find_spec(
        self, name: str, path: Any = None, target: ModuleType | None = None
    ) -> ModuleSpec | None:
        if name not in self._patches:
            return None
        others = sys.meta_path[sys.meta_path.index(self) + 1 :]
        spec = next(filter(None, (f.find_spec(name, path, target) for f in others)), None)
        if spec and (loader := spec.loader):
            execute = loader.exec_module

            def exec_module(module: ModuleType) -> None:
                execute(module)
                if module.__name__ == name:  # A loader may serve several modules.
                    self._patches[name](module)

            loader.exec_module = exec_module  # type: ignore[method-assign]
        return spec
