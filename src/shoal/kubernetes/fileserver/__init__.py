"""A job's files, served by its launcher to hosts that share no disk with it."""
