"""What every process shares: the job's spec and store, the wire protocol, and stored formats."""
