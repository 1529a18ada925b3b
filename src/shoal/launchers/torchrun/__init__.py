"""`shoal torchrun`."""
