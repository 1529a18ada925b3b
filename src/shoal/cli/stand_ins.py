"""torchrun, horovodrun, ddlrun and exec: the commands for programs written for other tools."""

import os
from typing import TYPE_CHECKING

import click

from shoal.compat.etjob import FOLDER_VARIABLE
from shoal.errors import UsageError

if TYPE_CHECKING:
    from shoal.compat.program import Program


class _Verbatim(click.Command):
    """Hands its arguments on as they are, to be read by another tool's rules."""

    def parse_args(self, ctx: click.Context, args: list[str]) -> list[str]:
        ctx.params["arguments"] = args
        return []


@click.command(cls=_Verbatim)
def torchrun(arguments: list[str]) -> int:
    """Stand in for torchrun, with its flags."""
    from shoal.compat.torchrun import flags, node, translate

    if FOLDER_VARIABLE in os.environ:
        return _run(translate.as_a_program(flags.parse(arguments)))
    return node.run_node(arguments)


@click.command(cls=_Verbatim)
def horovodrun(arguments: list[str]) -> int:
    """Stand in for horovodrun, with its flags."""
    from shoal.compat.horovodrun import read

    return _run(read(arguments, in_a_job=FOLDER_VARIABLE in os.environ))


@click.command(cls=_Verbatim)
def ddlrun(arguments: list[str]) -> int:
    """Stand in for IBM's ddlrun, with its flags."""
    from shoal.compat.ddlrun import read

    return _run(read(arguments, in_a_job=FOLDER_VARIABLE in os.environ))


@click.command("exec", context_settings={"allow_interspersed_args": False})
@click.argument("command", nargs=-1, required=True, metavar="COMMAND...")
def execute(command: tuple[str, ...]) -> None:
    """Run a command in which `import horovod` finds Shoal's, under mpirun or srun.

    Example: mpirun -np 4 shoal exec python train.py
    """
    from shoal.common.job import aliases
    from shoal.common.job.command import check_command, execute

    check_command(command, ".", os.environ)
    execute(command, os.environ | aliases.python_path(aliases.FOLDER, os.environ))


def _run(program: "Program | str") -> int:
    from shoal.cli import foreground
    from shoal.client.progress import say
    from shoal.compat.program import as_a_job

    if isinstance(program, str):
        print(program)
        return 0
    if "SHOAL_WORKER" in os.environ:
        raise UsageError(
            f"{program.conventions.tool} is running in each of a job's replicas; submit the job "
            "as an etjob, whose command runs once"
        )
    for note in program.notes:
        say(note)
    if FOLDER_VARIABLE in os.environ:
        return foreground.run_within_a_job(program)
    return foreground.run_in_foreground(as_a_job(program), program.output_folder)


COMMANDS = (torchrun, horovodrun, ddlrun, execute)
