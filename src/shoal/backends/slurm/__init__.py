"""Slurm, for an ordinary user: within an allocation, or through the queue."""
