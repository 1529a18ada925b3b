"""Choosing a job's size by its measured speed. Nothing here has a clock, a socket or a disk."""
