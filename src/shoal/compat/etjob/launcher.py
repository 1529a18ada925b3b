"""Runs an etjob's command, and ends the job with it."""

import contextlib
import os
import shlex
import signal
import subprocess
import threading
import time
from collections import deque
from pathlib import Path
from typing import IO

from msgspec.structs import replace

from shoal.client.folder_job import FolderJob
from shoal.client.request.etjob import TOOLS
from shoal.common import linux
from shoal.common.job import aliases, log, processes
from shoal.common.job.launch import module_command, report_ready
from shoal.common.job.lease import FolderLease
from shoal.common.job.status import State
from shoal.common.job.store import JobFolder
from shoal.compat.etjob import FOLDER_VARIABLE, LOG_VARIABLE
from shoal.compat.etjob.programs import stop_program
from shoal.controlplane.coordinator.status_writer import StatusWriter
from shoal.controlplane.membership.actions import Finish
from shoal.controlplane.membership.failures import gist, job_exit_code
from shoal.controlplane.membership.summary import PLAIN_AFTER
from shoal.errors import EXIT_DEPARTED

_POLL = 0.05
_GRACE = 10.0
_DRAIN_TIMEOUT = 1.0
_LAST_LINES = 40
_LONGEST_LINE = 1 << 16
_NO_PROGRAM = (
    "shoal: the command used none of the job's workers; if a script of yours activates an "
    "environment, write `shoal torchrun` or `shoal horovodrun` in it"
)


class Launcher:
    def __init__(self, folder: JobFolder) -> None:
        self._folder, self._spec = folder, folder.read_record().spec
        self._me = processes.identify(os.getpid())
        self._stopped_at: float | None = None
        self._last_lines: deque[str] = deque(maxlen=_LAST_LINES)

    def run(self, previous: int) -> None:
        lease = FolderLease(self._folder)
        if (interim := lease.read()) is None or interim.number != previous:
            return
        term = replace(interim, number=previous + 1, holder=None, ended=True, launcher=self._me)
        for number in linux.STOP_SIGNALS:
            signal.signal(number, self._on_signal)
        if not lease.claim(term):
            return
        StatusWriter(self._folder).show_only(self._spec, self._me, State.PENDING)
        report_ready()
        code = self._run_the_command(term.number)
        is_stopped = self._stopped_at is not None
        if code == 0 and self._folder.last_term_number() == term.number:
            self._say("err", _NO_PROGRAM)
        stop_program(
            FolderJob(self._folder), "" if is_stopped else "the job's command ended before it"
        )
        self._conclude(code)

    def _on_signal(self, *_: object) -> None:
        self._stopped_at = self._stopped_at or time.monotonic()

    def _run_the_command(self, own_term: int) -> int:
        pipes = [os.pipe(), os.pipe()]
        variables = {
            FOLDER_VARIABLE: str(self._folder.path),
            LOG_VARIABLE: str(os.fstat(pipes[0][1]).st_ino),
            "PATH": f"{self._write_tools()}{os.pathsep}{os.environ.get('PATH', os.defpath)}",
            "PWD": self._spec.working_dir,
            **aliases.python_path(aliases.FOLDER, os.environ),
        }
        command = subprocess.Popen(
            _with_the_tools(self._spec.command),
            cwd=self._spec.working_dir,
            env=os.environ | variables,
            stdout=pipes[0][1],
            stderr=pipes[1][1],
            process_group=0,
        )
        shippers = []
        for stream, (read, write) in zip(("out", "err"), pipes, strict=True):
            os.close(write)
            arguments = stream, os.fdopen(read, "rb")
            shippers.append(threading.Thread(target=self._ship, args=arguments, daemon=True))
            shippers[-1].start()
        self._await(command.pid, own_term)
        linux.signal_group(command.pid, signal.SIGKILL)  # Before it is reaped, and its id is free.
        for shipper in shippers:
            shipper.join(_DRAIN_TIMEOUT)
        return command.wait()

    def _await(self, pid: int, own_term: int) -> None:
        shown_at, was_told = time.monotonic() + PLAIN_AFTER, False
        while not os.waitid(os.P_PID, pid, os.WEXITED | os.WNOHANG | os.WNOWAIT):
            time.sleep(_POLL)
            if time.monotonic() > shown_at:
                shown_at = float("inf")
                if self._folder.last_term_number() == own_term:
                    StatusWriter(self._folder).show_only(self._spec, self._me, State.RUNNING)
            if self._stopped_at and not was_told:
                was_told = True
                linux.signal_group(pid, signal.SIGTERM)
            if self._stopped_at and time.monotonic() > self._stopped_at + _GRACE:
                return

    def _write_tools(self) -> str:
        folder = self._folder.path / "bin"
        folder.mkdir(exist_ok=True)
        for tool in TOOLS:
            script = f'#!/bin/sh\nexec {shlex.join(module_command("shoal", tool))} "$@"\n'
            (folder / tool).write_text(script)
            (folder / tool).chmod(0o700)
        return str(folder)

    def _ship(self, stream: str, pipe: IO[bytes]) -> None:
        while line := pipe.readline(_LONGEST_LINE):
            text = line.rstrip(b"\r\n").decode(errors="replace")
            if stream == "err":
                self._last_lines.append(text.removeprefix("shoal: "))
            self._say(stream, text)

    def _say(self, stream: str, text: str) -> None:
        with contextlib.suppress(OSError):
            log.append(self._folder.log, [log.Line(log.LAUNCHER, stream, text)])

    def _conclude(self, code: int) -> None:
        status_writer, term = StatusWriter(self._folder), self._folder.read_term()
        last = term.result if term else None
        if code == 0 and self._stopped_at is None:
            finish = Finish(State.SUCCEEDED, 0)
        elif self._stopped_at is not None:
            finish = Finish(State.SUSPENDED, EXIT_DEPARTED, self._spec.how_to_continue)
        elif last and last.state is State.FAILED and last.exit_code == code:
            finish = Finish(State.FAILED, code, last.message, status_writer.status.traceback)
        else:
            said = " ... ".join(gist("\n".join(self._last_lines.copy())))
            said = f" ({said})" * bool(said)
            how = f"exited with status {code}" if code > 0 else f"was killed by signal {-code}"
            finish = Finish(State.FAILED, job_exit_code(code), f"its command {how}{said}")
        status_writer.close(finish)
        if term:
            self._folder.write_term(replace(term, ended=True, launcher=None))


def _with_the_tools(command: tuple[str, ...]) -> tuple[str, ...]:
    """As functions too, since a line that activates an environment puts its own first in PATH."""
    match command:
        case (shell, "-c", line, *rest) if Path(shell).name in ("sh", "bash"):
            functions = (
                f'{tool}() {{ "${FOLDER_VARIABLE}/bin/{tool}" "$@"; }}; ' for tool in TOOLS
            )
            return shell, "-c", "".join(functions) + line, *rest
    return command
