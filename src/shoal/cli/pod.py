"""`shoal pod`: what the operator runs in a job's pods."""

import logging
import os
import threading

import click


@click.group(hidden=True)
def pod() -> None:
    """What the operator runs in a job's pods."""


@pod.command
@click.argument("job")
def launcher(job: str) -> None:
    from shoal.kubernetes.pod import launcher

    as_a_first_process()
    launcher.run(job)


@pod.command
@click.argument("host")
@click.argument("index", type=int)
@click.argument("attempt", type=int)
def worker(host: str, index: int, attempt: int) -> None:
    from shoal.kubernetes.pod import worker

    worker.run(host, index, attempt)


def as_a_first_process() -> None:
    """Kubernetes restarts a process that has ended, and not one that has lost a thread."""

    def end(failure: threading.ExceptHookArgs) -> None:
        threading.__excepthook__(failure)
        os._exit(1)

    threading.excepthook = end
    logging.basicConfig(format="%(asctime)s %(message)s", level=logging.INFO)


COMMANDS = (pod,)
