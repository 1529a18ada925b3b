"""Jobs on Kubernetes."""

from shoal.client.clusters.catalogue import apply, find, statuses, submit

__all__ = ["apply", "find", "statuses", "submit"]
