"""Jobs on Kubernetes."""

from shoal.client.clusters.catalogue import apply, find, has_resource, statuses, submit

__all__ = ["apply", "find", "has_resource", "statuses", "submit"]
