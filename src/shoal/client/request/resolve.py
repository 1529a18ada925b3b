"""Options become a spec."""

from pathlib import Path

from msgspec.structs import replace

from shoal.backends.slurm import containers
from shoal.client.request import etjob
from shoal.client.request.options import Options, parse_data_dir
from shoal.client.request.placement import place
from shoal.common.checkpoint_format.layout import START_VARIABLE
from shoal.common.job import output, start_point
from shoal.common.job.command import parse_command, suggest_name
from shoal.common.job.settings import read_settings
from shoal.common.job.spec import DEFAULT_MAX_WORKERS, Container, JobSpec


def to_spec(options: Options, *, in_foreground: bool = False) -> JobSpec:
    """All but what only Kubernetes has."""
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
        autoscale=options.autoscale,
        shards=options.shards,
        cpu=options.cpu,
        memory=options.memory,
        image=options.image,
        max_restarts=options.max_restarts,
        liveness_timeout=options.liveness_timeout,
        step_timeout=options.step_timeout,
        **place(options, settings.on, in_foreground=in_foreground),
    )
    if options.start_from is not None:
        path = options.start_from.rstrip("/")
        if spec.backend != "kubernetes":  # There it is a path in the pods.
            start_point.check(path := output.normalize(path), spec.output_dir)
        spec = replace(spec, env=spec.env | {START_VARIABLE: path})
    if options.container_runtime:
        container = Container(
            options.container_runtime, tuple(map(parse_data_dir, options.data_dir))
        )
        spec = replace(spec, container=container, image=containers.locate_image(spec.image or ""))
        containers.check(spec)
    return etjob.with_variables(spec, options.gpus) if spec.is_etjob else spec


def _has_range(options: Options) -> bool:
    """Beside a number of --workers, --max-workers only limits scaling out."""
    has_limit = options.max_workers != DEFAULT_MAX_WORKERS
    return options.min_workers is not None or (has_limit and not isinstance(options.workers, int))
