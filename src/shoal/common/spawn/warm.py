"""Warm starts: running a Python command inside an interpreter that has imported torch already.

Importing torch, not regrouping, is what a newcomer waits for.
"""

import contextlib
import gc
import importlib
import itertools
import os
import re
import runpy
import shutil
import sys
from collections.abc import Mapping, Sequence
from pathlib import Path
from typing import NamedTuple

from shoal.common.job import aliases, payload
from shoal.common.spawn import hooks

# The first optimizer imports dynamo, and asking for deterministic kernels imports inductor.
_PRELOAD = ("torch", "torch._dynamo", "torch._inductor.config", "shoal.training")
_IMPORTS_TORCH = re.compile(r"^\s*(?:import|from)\s.*\b(?:torch|shoal)\b", re.MULTILINE)
_TOUCHES_ENVIRONMENT = re.compile(r"environ|putenv|dotenv")


class PythonCall(NamedTuple):
    target: str
    is_module: bool
    arguments: Sequence[str]


def python_call(command: Sequence[str], env: Mapping[str, str], cwd: str) -> PythonCall | None:
    """The command as a call into this interpreter, if a warm start cannot change its meaning."""
    if env.get("SHOAL_WARM_START") == "0" or not _is_this_python(command[0], env, cwd):
        return None
    match list(command[2:] if command[1:2] and command[1] == "-u" else command[1:]):
        case ["-m", payload.MODULE]:
            return PythonCall(payload.MODULE, True, ())
        case ["-m", "shoal.transformers", *arguments]:  # It imports torch before the script runs.
            return PythonCall("shoal.transformers", True, arguments)
        case ["-m", module, *arguments]:
            call = PythonCall(module, True, arguments)
            base = Path(cwd, *module.split("."))
            source = base / "__main__.py" if base.is_dir() else base.with_suffix(".py")
        case [script, *arguments] if not script.startswith("-"):
            call, source = PythonCall(script, False, arguments), Path(cwd, script)
        case _:
            return None
    try:
        text = source.read_text(errors="replace")
    except OSError:
        return None
    # Variables that a script sets before it imports torch are meant to be read by that import.
    imports = list(_IMPORTS_TORCH.finditer(text))
    first = next((found for found in imports if "torch" in found[0]), None)
    if not imports or _TOUCHES_ENVIRONMENT.search(text, 0, (first or imports[0]).start()):
        return None
    return call


def preload() -> None:
    """Nothing here may touch CUDA or start a thread pool: neither survives a fork."""
    gc.disable()  # Imports leave little garbage, and searching for it takes a tenth of their time.
    for module in _PRELOAD:
        with contextlib.suppress(Exception):  # The script's own import will say what is wrong.
            importlib.import_module(module)
    gc.freeze()  # Collections would dirty the shared pages, and make every exit slow.
    gc.enable()


def run(call: PythonCall) -> None:
    """Run as the main program, the way that a fresh interpreter would."""
    if torch := sys.modules.get("torch"):
        torch.default_generator.seed()
    if numpy_random := sys.modules.get("numpy.random"):
        numpy_random.seed()
    # This interpreter has read its PYTHONPATH already. The aliases go behind that, as when cold.
    users = set(map(os.path.abspath, os.environ.get("PYTHONPATH", "").split(os.pathsep)))
    sys.path.insert(
        len(list(itertools.takewhile(users.__contains__, sys.path))), str(aliases.FOLDER)
    )
    hooks.install()
    sys.argv = [call.target, *call.arguments]
    try:
        if call.is_module:
            sys.path.insert(0, str(Path.cwd()))
            runpy.run_module(call.target, run_name="__main__", alter_sys=True)
        else:
            run_script(Path(call.target).absolute())
    except Exception as error:
        frames = error.__traceback__
        while frames and frames.tb_frame.f_globals["__name__"] in (__name__, "runpy"):
            frames = frames.tb_next
        sys.excepthook(type(error), error.with_traceback(frames), frames)
        sys.exit(1)


def run_script(path: Path) -> None:
    # Not runpy.run_path, which swaps __main__ back before the exit handlers have run.
    sys.path.insert(0, str(path.resolve().parent))
    main = sys.modules["__main__"] = type(sys)("__main__")
    main.__file__ = str(path)
    exec(compile(path.read_bytes(), path, "exec", dont_inherit=True), vars(main))


def _is_this_python(program: str, env: Mapping[str, str], cwd: str) -> bool:
    found = shutil.which(Path(cwd, program) if os.sep in program else program, path=env.get("PATH"))
    if found is None:
        return False
    # The folder counts as well, since virtual environments share one binary.
    theirs, ours = Path(found), Path(sys.executable)
    return theirs.parent.samefile(ours.parent) and theirs.samefile(ours)
