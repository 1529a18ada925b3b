"""Errors whose message, a line or two naming cause and cure, is all that a user needs."""

EXIT_DEPARTED = 75
"""The status of a replica that left between steps (EX_TEMPFAIL): not done, and not broken."""


class ShoalError(RuntimeError):
    """Something that trying again will not cure."""


class UsageError(ShoalError, ValueError):
    """Bad usage or input."""


def missing_extra(extra: str, purpose: str) -> UsageError:
    return UsageError(
        f"{purpose} needs the {extra} extra; in Shoal's checkout: pip install '.[{extra}]'"
    )


class JobFailedError(ShoalError):
    """Its message ends with the traceback of the worker that failed first."""
