"""What the command line does, from Python."""

from shoal.api.functions import apply, get, jobs, submit
from shoal.api.job import Job

__all__ = ["Job", "apply", "get", "jobs", "submit"]
