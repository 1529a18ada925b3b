"""The processes that run a job without training it: its coordinator, and an agent per worker."""
