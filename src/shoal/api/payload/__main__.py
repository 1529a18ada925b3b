"""Each replica's command: opens the job's payload, and calls what is in it."""

import io
import linecache
import os
import sys
import traceback
from pathlib import Path

import msgspec
import torch

from shoal.api.payload.header import Header, this_python
from shoal.common.job import payload


def main() -> None:
    line, _, body = Path(os.environ.pop(payload.VARIABLE)).read_bytes().partition(b"\n")
    header = msgspec.json.decode(line, type=Header)
    if header.python != this_python():  # Its bytecode could crash this one.
        sys.exit(
            f"the job was submitted from {header.python}, and its workers have {this_python()}; "
            "use the same version on both sides"
        )
    sys.path += [entry for entry in header.path if entry not in sys.path]
    linecache.cache.update({name: (0, None, lines, name) for name, lines in header.sources.items()})
    # The built-in hook reads files only, and would show no line of a cell.
    sys.excepthook = traceback.print_exception
    call = torch.load(io.BytesIO(body), map_location="cpu", weights_only=False)
    del body
    call()


main()
