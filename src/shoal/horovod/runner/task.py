"""python -m shoal.horovod.runner.task FOLDER is each rank of `horovod.run`."""

import os
import pickle
import sys
from pathlib import Path

import cloudpickle

from shoal.horovod.common import basics
from shoal.horovod.runner import CALL_FILE, RESULT_PREFIX


def main(folder: Path) -> None:
    if not (folder / CALL_FILE).exists():
        sys.exit(f"horovod.run needs a SHOAL_HOME that all hosts share, and {folder} is not here")
    with (folder / CALL_FILE).open("rb") as file:
        sys.path += [entry for entry in pickle.load(file) if entry not in sys.path]
        func, args, kwargs = pickle.load(file)
    result = cloudpickle.dumps(func(*args, **kwargs))
    rank = basics.last_rank()
    name = f"{RESULT_PREFIX}{os.environ['HOROVOD_RANK'] if rank is None else rank}"
    (folder / name).write_bytes(result)


if __name__ == "__main__":
    main(Path(sys.argv[1]))
