"""`shoal doctor`: a job's checks of its hosts, ahead of time."""
