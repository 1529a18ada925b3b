"""The folders that give a job's programs the modules of the tools that Shoal stands in for."""

import os
from collections.abc import Mapping
from pathlib import Path

FOLDER = Path(__file__).parents[1] / "_aliases"
DDL_BACKEND = FOLDER / "for_ddlrun"


def python_path(folder: Path, env: Mapping[str, str]) -> dict[str, str]:
    """The change to `env` that puts `folder` on the path, behind the user's own."""
    known = [entry for entry in env.get("PYTHONPATH", "").split(os.pathsep) if entry]
    return {"PYTHONPATH": os.pathsep.join(dict.fromkeys([*known, str(folder)]))}
