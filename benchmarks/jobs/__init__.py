"""The contenders, each behind the interface of `base.Job`."""
