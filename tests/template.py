"""The template that all test jobs share. It is Shoal's own, but for how a replica's process ends.

After the exit handlers, Python would take torch apart, which costs a third of a short job's CPU.
Tests of how a script ends ask for that with the `whole_exits` fixture.
"""

import atexit
import os
import runpy
import threading

WHOLE_EXITS = "SHOAL_TEST_WHOLE_EXITS"

if __name__ == "__main__":
    status = 0
    try:
        runpy.run_module("shoal.common.spawn")
    except SystemExit as leaving:
        if not isinstance(status := leaving.code or 0, int) or WHOLE_EXITS in os.environ:
            raise
    if WHOLE_EXITS not in os.environ:
        threading._shutdown()
        atexit._run_exitfuncs()
        os._exit(status)
