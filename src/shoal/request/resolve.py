"""Options become a spec."""

from pathlib import Path

from shoal.job import output
from shoal.job.command import parse_command, suggest_name
from shoal.job.settings import read_settings
from shoal.job.spec import DEFAULT_MAX_WORKERS, JobSpec
from shoal.request import etjob, pods
from shoal.request.options import Options
from shoal.request.placement import place


def resolve(options: Options, *, in_foreground: bool = False) -> tuple[JobSpec, list[str]]:
    """Also returns a note on each thing that the user may not expect."""
    settings, command = read_settings(), options.command
    once = etjob.read(command, is_etjob=options.etjob)
    spec = JobSpec(
        name=suggest_name(command) if options.name is None else options.name,
        command=parse_command(command) if once is None else once,
        is_etjob=once is not None,
        env=options.env,
        working_dir=str(Path(options.working_dir or ".").expanduser().absolute()),
        output_dir=output.normalize(options.output_dir) if options.output_dir else None,
        min_workers=1 if options.min_workers is None else options.min_workers,
        max_workers=options.max_workers,
        has_range=_has_range(options),
        cpu=options.cpu,
        memory=options.memory,
        image=options.image,
        max_restarts=options.max_restarts,
        liveness_timeout=options.liveness_timeout,
        step_timeout=options.step_timeout,
        **place(options, settings.on, in_foreground=in_foreground),
    )
    if spec.is_etjob:
        spec = etjob.with_variables(spec, options.gpus)
    if spec.backend == "kubernetes":
        return pods.on_a_cluster(spec, options, settings)
    is_used = str(spec.priority) == options.priority
    if ignored := [f for f in pods.flags_given(options) if not (f == "--priority" and is_used)]:
        return spec, [f"{', '.join(ignored)}: ignored on {spec.backend}"]
    return spec, []


def _has_range(options: Options) -> bool:
    """Beside a number of --workers, --max-workers only limits scaling out."""
    has_limit = options.max_workers != DEFAULT_MAX_WORKERS
    return options.min_workers is not None or (has_limit and not isinstance(options.workers, int))
