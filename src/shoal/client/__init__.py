"""Everything that a user can do to a job, free of any presentation."""
