"""Errors whose message, a line or two naming cause and cure, is all that a user needs."""

EXIT_DEPARTED = 75
"""The status of a replica that left between steps (EX_TEMPFAIL): not done, and not broken."""


class ShoalError(RuntimeError):
    """Something that trying again will not cure."""


class UsageError(ShoalError, ValueError):
    """Bad usage or input."""


class UnfitError(ShoalError):
    """This worker cannot take part in the job, which can go on without it."""


class ShardLostError(ShoalError):
    """Another process of this replica has ended. If it failed, that is the cause to report."""


class NoSuchJobError(UsageError):
    """It is not where it was looked for."""


def no_such_job(name: str, namespace: str = "") -> NoSuchJobError:
    rest = f" in {namespace}" if namespace else "; `shoal list` shows your jobs"
    return NoSuchJobError(f"there is no job named {name!r}{rest}")


def missing_extra(extra: str, purpose: str) -> UsageError:
    return UsageError(
        f"{purpose} needs the {extra} extra; in Shoal's checkout: pip install '.[{extra}]'"
    )


class JobFailedError(ShoalError):
    """Its message ends with the traceback of the worker that failed first."""
