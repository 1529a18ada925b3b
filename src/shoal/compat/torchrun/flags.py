"""torchrun's command line, read as torchrun reads it."""

import argparse
import os
import re
import signal
from collections.abc import Mapping, Sequence
from typing import Any, NoReturn

from shoal.common.units import parse_duration
from shoal.compat.arguments import Parser, explained
from shoal.errors import UsageError

Streams = int | dict[int, int]
"""0 for none, 1 for standard output, 2 for standard error, 3 for both; for all or by local rank."""

_DESCRIPTION = """Stands in for torchrun: run the same command on each node.

A program on Shoal's loop is resized in place. Any other is restarted, from a warm start.
Long flags take hyphens or underscores, and default to the variable PET_<FLAG>.

Example: shoal torchrun --nnodes=1:4 --nproc-per-node=2 --rdzv-backend=c10d \\
    --rdzv-endpoint=node1:29400 --rdzv-id=job1 train.py"""


def parse(arguments: Sequence[str], env: Mapping[str, str] = os.environ) -> argparse.Namespace:
    parser = Parser("torchrun", "SCRIPT [ARGUMENT...]", _DESCRIPTION)

    def add(name: str, text: str, *short: str, **options: Any) -> None:
        spellings = dict.fromkeys((f"--{name}", f"--{name.replace('-', '_')}"))
        inherited = env.get(f"PET_{name.replace('-', '_').upper()}")
        if options.get("action") == "store_true":
            options["default"] = (inherited or "0").lower() not in ("0", "false")
        else:
            options["default"] = options.get("default") if inherited is None else inherited
            options.setdefault("metavar", name.rpartition("-")[2].upper())
        parser.add_argument(*short, *spellings, help=text, **options)

    def switch(name: str, text: str, *short: str) -> None:
        add(name, text, *short, action="store_true")

    add("nnodes", "N, or MIN:MAX", default="1", type=explained(_node_range))
    add("nproc-per-node", "a number, auto, cpu or gpu", default="1", metavar="N")
    add("rdzv-backend", "static (the default), c10d, etcd or etcd-v2", default="static")
    add("rdzv-endpoint", "HOST[:PORT] of the first node, or of etcd", default="")
    add("rdzv-id", "tells jobs apart", default="none")
    add("rdzv-conf", "KEY=VALUE,...", default="", type=explained(_settings))
    switch("standalone", "one node, with no rendezvous")
    add("max-restarts", "after failures; by default 0, or 3 on Shoal's loop", type=int, metavar="N")
    add("node-rank", "with the static backend", type=int)
    add("master-addr", "with the static backend")
    add("master-port", "with the static backend", type=int)
    add("local-addr", "the address at which other nodes reach this one", default="")
    add("role", "the value of ROLE_NAME", default="default")
    switch("module", "SCRIPT is a module", "-m")
    switch("no-python", "SCRIPT is a program")
    switch("run-path", "SCRIPT is a Python file, whatever -m and --no-python say")
    switch("virtual-local-rank", "each process sees only its own GPU, with LOCAL_RANK=0")
    add("log-dir", "for redirected output; by default in the job's folder")
    streams = {"default": "0", "type": explained(_streams), "metavar": "STREAMS"}
    add("redirects", "to files: 1 stdout, 2 stderr, 3 both, or as in 0:1,1:2", "-r", **streams)
    add("tee", "to files, and here with a prefix", "-t", **streams)
    macros = "for --tee, with ${role_name}, ${local_rank}, ${rank} and ${hostname}"
    add(
        "log-line-prefix-template", macros, default=env.get("TORCHELASTIC_LOG_LINE_PREFIX_TEMPLATE")
    )
    add("local-ranks-filter", "the ranks to show, as in 0,2", default="", type=explained(_ranks))
    for stream in ("stdout", "stderr"):
        text = "copy the lines with any of these words to a file"
        add(f"duplicate-{stream}-filters", text, default="", type=_words)
    signals = {"default": "SIGTERM,SIGINT,SIGHUP,SIGQUIT", "type": explained(_signals)}
    add("signals-to-handle", "make this node leave", metavar="SIGNALS", **signals)
    grace = env.get("TORCH_ELASTIC_SHUTDOWN_TIMEOUT", "30")
    add("shutdown-timeout", "seconds from SIGTERM to SIGKILL", default=grace, type=float)
    for name in IDLE_FLAGS:
        add(name, "has no effect, and says so")
    add("print-completion", argparse.SUPPRESS, type=explained(_refuse_completion))
    switch("legacy", "stand in for torch.distributed.launch, and pass --local-rank")
    switch("use-env", "with --legacy, do not pass --local-rank")
    add("output-dir", "for a program on Shoal's loop; a rerun resumes from it")
    duration = {"type": explained(parse_duration), "metavar": "DURATION"}
    add("liveness-timeout", "a node silent for longer is dropped; by default 3s", **duration)
    add("step-timeout", "a replica stuck for longer is replaced", default="20m", **duration)
    parser.add_argument("script", metavar="SCRIPT", help="all that follows it is its own")
    parser.add_argument("arguments", nargs=argparse.REMAINDER, default=[], help=argparse.SUPPRESS)

    options = parser.parse_args(arguments)
    options.command = [options.script, *options.arguments]
    return options


IDLE_FLAGS = {
    "monitor-interval": "processes are not polled, so an exit is seen at once",
    "start-method": "a script starts as a program of its own",
    "event-log-handler": "events go to `shoal get`",
    "logs-specs": "log files are laid out as by torchrun's default",
    "numa-binding": "processes are not bound to cores; use --no-python with numactl",
}


def _refuse_completion(_shell: str) -> NoReturn:
    raise UsageError("Shoal has its own completion, which docs/commands.md describes")


def _match(pattern: str, text: str, form: str) -> list[int]:
    if not re.fullmatch(pattern, text.replace(" ", ""), re.ASCII):
        raise UsageError(f"{text!r} is not {form}")
    return [int(number) for number in re.findall(r"\d+", text)]


def _node_range(text: str) -> tuple[int, int]:
    numbers = _match(r"\d{1,9}(:\d{1,9})?", text, "N or MIN:MAX")
    if not 1 <= numbers[0] <= numbers[-1]:
        raise UsageError(f"in {text!r}, MIN must be from 1 to MAX")
    return numbers[0], numbers[-1]


def _streams(text: str) -> Streams:
    numbers = _match(r"[0-3]|\d{1,9}:[0-3](,\d{1,9}:[0-3])*", text, "0 to 3, or as in 0:1,1:2")
    return dict(zip(numbers[::2], numbers[1::2], strict=True)) if ":" in text else numbers[0]


def _ranks(text: str) -> list[int]:
    return _match(r"(\d{1,9}(,\d{1,9})*)?", text, "a list of local ranks, as in 0,2")


def _words(text: str) -> list[str]:
    """A doubled comma stands for a comma."""
    return [word.replace(",,", ",") for word in re.findall(r"(?:,,|[^,])+", text)]


def _settings(text: str) -> dict[str, str]:
    pairs = [entry.partition("=") for entry in text.split(",") if entry.strip()]
    if not all(key.strip() and value.strip() for key, _, value in pairs):
        raise UsageError(f"{text!r} is not of the form KEY=VALUE,KEY=VALUE")
    return {key.strip(): value.strip() for key, _, value in pairs}


def _signals(text: str) -> tuple[int, ...]:
    names = [name.strip().upper() for name in text.split(",") if name.strip()]
    catchable = signal.Signals.__members__.keys() - {"SIGKILL", "SIGSTOP"}
    if unknown := [name for name in names if name not in catchable]:
        raise UsageError(f"{unknown[0]} is not a signal that can be handled")
    return tuple(signal.Signals[name] for name in names)
