"""The slots of a machine, or of hosts over ssh, divided among one user's jobs."""
