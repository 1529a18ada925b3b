"""`python -m shoal.transformers`: installing the adapter, and then running an unedited script."""

import argparse
import runpy
import sys
from pathlib import Path

from shoal.common.spawn.warm import run_script
from shoal.errors import UsageError
from shoal.training.adapters.transformers.patches import install


def main() -> None:
    parser = argparse.ArgumentParser(
        prog="python -m shoal.transformers",
        usage="%(prog)s [--virtual-devices N] (SCRIPT | -m MODULE) [ARGUMENT...]",
        description="Run a script with Hugging Face's Trainer on Shoal.",
        epilog="Example: shoal run --workers 2 -- %(prog)s --virtual-devices 8 train.py",
    )
    parser.add_argument(
        "--virtual-devices", type=int, metavar="N", help="how many devices to train as"
    )
    parser.add_argument("-m", dest="module", nargs=argparse.REMAINDER, help="run a module")
    parser.add_argument("script", nargs=argparse.REMAINDER, help="a script, and its arguments")
    options = parser.parse_args()
    if not (words := (options.module or []) + options.script):
        parser.error("give a script, or -m and a module")
    if not options.module and not Path(words[0]).is_file():
        parser.error(f"there is no script {words[0]!r}")
    try:
        install(virtual_devices=options.virtual_devices)
    except UsageError as error:
        parser.exit(2, f"shoal: {error}\n")
    sys.argv = words
    if options.module:
        runpy.run_module(words[0], run_name="__main__", alter_sys=True)
    else:
        sys.path.pop(0)  # The working folder, which `python SCRIPT` would not have there.
        run_script(Path(words[0]).absolute())
