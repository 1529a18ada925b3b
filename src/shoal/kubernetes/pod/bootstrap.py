"""How a launcher comes by its job's folder: afresh, from its volume, or from the ElasticJob."""

import contextlib
import os
import sys
import time
from pathlib import Path

from kubernetes.utils import parse_quantity
from msgspec.structs import replace

from shoal.client import submission
from shoal.client.folder_job import FolderJob
from shoal.client.request.options import Options
from shoal.client.request.resolve import to_spec
from shoal.common.control.wire import TOKEN_VARIABLE
from shoal.common.job import output, payload
from shoal.common.job.command import check_command
from shoal.common.job.launch import first_term
from shoal.common.job.lease import FolderLease
from shoal.common.job.output import SCHEME
from shoal.common.job.settings import read_settings
from shoal.common.job.spec import JobSpec
from shoal.common.job.status import JobStatus, State
from shoal.common.job.store import FORMAT, JobFolder, JobRecord, home
from shoal.common.job.term import Term
from shoal.controlplane.coordinator.status_writer import StatusWriter
from shoal.controlplane.membership.actions import Finish
from shoal.errors import EXIT_DEPARTED, ShoalError, UsageError
from shoal.kubernetes import names, pod_options, storage
from shoal.kubernetes.elastic_job import ResourceStatus
from shoal.kubernetes.elastic_options import options_of
from shoal.kubernetes.fileserver.protocol import OUTPUT
from shoal.kubernetes.names import Object
from shoal.kubernetes.pod.environment import WORKING_DIR, has_files, output_marker, unpack_files
from shoal.kubernetes.pod.status_sync import StatusSync

_TERMS_PER_LAUNCHER = 100
"""More than the last launcher can have begun without publishing them."""
_NO_VOLUME = "the launcher pod has no volume, so the log and any files in it go if that pod does"
_LOST = "the log and any files in the launcher were lost with its last pod"


def set_up(status_sync: StatusSync) -> FolderJob:
    unpack_files()
    resource, trouble = status_sync.resource, _choose_a_home(status_sync.resource)
    resource_status, spec = ResourceStatus.of(resource), _spec_of(resource)
    # A job that has begun is not refused: that would lose what it has.
    if resource_status.job is None and trouble and storage.is_needed(resource):
        raise UsageError(trouble)
    _mark_the_output(spec, must=resource_status.job is None)
    if resource_status.job is None and "launcherTemplate" not in resource["spec"]:
        check_command(spec.command, spec.working_dir, os.environ)  # Before a GPU is waited for.
    folder = JobFolder.named(spec.name)
    record = JobRecord(FORMAT, spec, os.environ[TOKEN_VARIABLE], dict(os.environb))
    if folder.exists():
        with contextlib.suppress(OSError):  # On a full volume, the old one will do.
            folder.write_record(record)
        return FolderJob(folder)
    roster = tuple(resource_status.roster)
    term = Term(
        resource_status.term, spec.name, workers=roster, kept=resource_status.kept, ended=not roster
    )
    folder.create(record, resource_status.job or JobStatus.first(spec, ""), term)
    status_writer = StatusWriter(folder)
    if resource_status.job is None and trouble:
        status_writer.announce(f"warning: {_NO_VOLUME}")
    elif resource_status.job:
        status_writer.announce(f"warning: {_LOST}")
        status = status_writer.status
        if "outputDir" not in resource["spec"] and not status.status.is_active:
            status.output_is_lost, status.message = True, status.message or _LOST
            if status.step and status.status is State.SUSPENDED:
                status_writer.close(
                    Finish(State.FAILED, 1, f"{_LOST}; resuming it would start afresh")
                )
    status_writer.save()
    return FolderJob(folder)


def begin(job: FolderJob, resource: Object) -> None:
    """Set an active job going, with the workers that it has. An etjob's command starts anew."""
    folder, wanted = job.folder, resource["spec"]
    record, last = folder.read_record(), folder.read_term()
    assert last is not None
    number = max(last.number, ResourceStatus.of(resource).term) + _TERMS_PER_LAUNCHER
    workers = () if last.ended or record.spec.is_etjob else last.workers
    kept = None if record.spec.is_etjob else last.kept  # That was the size of one of its programs.
    term = replace(
        first_term(job.name, number, kept.workers if kept else wanted["workers"]),
        workers=workers,
        kept=kept,
        follows_a_loss=bool(workers),
    )
    if workers and record.spec.autoscale and not (kept or last.is_sized_by_hand):
        term = replace(term, wanted=last.wanted or len(workers), search=last.search)
    elif workers:
        term = replace(term, is_sized_by_hand=last.is_sized_by_hand)
    if (status := folder.read_status()).status.is_active and wanted.get("suspend") and not workers:
        status.end(State.SUSPENDED, EXIT_DEPARTED, record.spec.how_to_continue, time.time())
        folder.write_status(status)
    if not status.status.is_active:
        FolderLease(folder).claim(Term(number, job.name, kept=kept, ended=True))
        return
    FolderLease(folder).claim(term)
    with contextlib.suppress(ShoalError):  # The job has failed, and says why.
        submission.start(folder, record, term, [])


def take_edits(job: FolderJob, resource: Object) -> None:
    """Into the record of a job that has no workers, so that all the next ones get them."""
    record = job.folder.read_record().as_submitted()
    if (spec := _spec_of(resource)) != record.spec:
        job.folder.write_record(replace(record, spec=spec))


def awaits_payload(resource: Object) -> bool:
    return bool(resource["spec"].get("uploadsPayload")) and ResourceStatus.of(resource).job is None


def capacity(resource: Object) -> int | None:
    """In bytes, of the claim that holds the job's folder."""
    if home().is_relative_to(names.STORAGE_PATH) and not storage.is_declined(resource):
        return int(parse_quantity(storage.size(resource)))
    return None


def _spec_of(resource: Object) -> JobSpec:
    metadata = resource["metadata"]
    options = replace(options_of(metadata, resource["spec"]), on="kubernetes")
    if begun := ResourceStatus.of(resource).job:  # Its output was accepted, by whichever release.
        spec = _resolve(replace(options, output_dir=None))
        spec = replace(spec, output_dir=begun.output_dir)
    else:
        spec = _resolve(options)
    launcher = names.launcher_host(spec.name, metadata["namespace"])
    has_payload = resource["spec"].get("uploadsPayload") or (WORKING_DIR / payload.FILE).exists()
    usual_dir = WORKING_DIR if has_payload or has_files() else "."
    if has_payload:  # The submitter does not know where Python is here.
        env = spec.env | {payload.VARIABLE: str(WORKING_DIR / payload.FILE)}
        spec = replace(spec, command=(sys.executable, *spec.command[1:]), env=env)
    return replace(
        spec,
        pods=None,
        working_dir=str(Path(spec.working_dir or usual_dir).absolute()),
        output_dir=spec.output_dir or f"{SCHEME}://{launcher}:{names.FILESERVER_PORT}/{OUTPUT}",
    )


def _choose_a_home(resource: Object) -> str:
    """Returns why the job's folder will not outlast this pod, with the cure."""
    scratch = f"{names.SCRATCH_PATH}/home"
    users_own = storage.mount_of(storage.launchers_template(resource), str(home()))
    if users_own and users_own.outlasts_the_pod:
        return ""
    if str(home()) == scratch:
        return storage.NO_DEFAULT_CLASS
    if users_own or not home().is_relative_to(names.STORAGE_PATH):
        return (
            f"SHOAL_HOME is {home()}, so the job's output would go with its launcher pod; "
            f"leave that variable and folder to Shoal, {storage.OTHER_PLACES}"
        )
    if os.access(names.STORAGE_PATH, os.W_OK):
        return ""
    os.environ["SHOAL_HOME"] = scratch
    return (
        f"user {os.getuid()} cannot write to the launcher's volume; set securityContext.fsGroup "
        f"in a job file's template, {storage.OTHER_PLACES}"
    )


def _mark_the_output(spec: JobSpec, *, must: bool) -> None:
    if spec.output_dir is None or output.is_url(spec.output_dir):
        return
    try:
        Path(spec.output_dir).mkdir(parents=True, exist_ok=True)
        output_marker(spec.output_dir).touch()
    except OSError as error:
        if must:
            raise UsageError(
                f"user {os.getuid()} cannot write to --output-dir {spec.output_dir} "
                f"({error.strerror}); make it writable, or choose another"
            ) from error


def _resolve(options: Options) -> JobSpec:
    return pod_options.on_a_cluster(to_spec(options), options, read_settings())[0]
