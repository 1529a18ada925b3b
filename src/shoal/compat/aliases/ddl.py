"""IBM's `ddl` module for TensorFlow is refused."""

raise ImportError(
    "IBM's ddl module is closed source, and Shoal has no stand-in for it; use horovod.tensorflow, "
    "which `shoal ddlrun` runs"
)
