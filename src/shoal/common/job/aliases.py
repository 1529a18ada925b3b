"""The folders that give a job's programs the modules of the tools that Shoal stands in for."""

import os
from collections.abc import Mapping
from pathlib import Path

FOLDER = Path(__file__).parents[2] / "compat" / "aliases"
DDL_BACKEND = FOLDER / "for_ddlrun"
STARTUP = FOLDER / "startup"


def python_path(folder: Path, env: Mapping[str, str]) -> dict[str, str]:
    """The change to `env` that puts `folder` on the path, behind the user's own."""
    return _joined(*env.get("PYTHONPATH", "").split(os.pathsep), str(folder))


def replica_path(env: Mapping[str, str]) -> dict[str, str]:
    """Python runs only the first `sitecustomize` that it finds, so Shoal's goes in front."""
    return _joined(str(STARTUP), *python_path(FOLDER, env)["PYTHONPATH"].split(os.pathsep))


def _joined(*entries: str) -> dict[str, str]:
    return {"PYTHONPATH": os.pathsep.join(dict.fromkeys(filter(None, entries)))}
