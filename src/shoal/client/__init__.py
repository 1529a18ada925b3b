"""From options to a spec, and what can be done to a job, free of any presentation."""
