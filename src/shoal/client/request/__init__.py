"""From what a user asks for, by flags, a manifest or a call, to a job's spec."""
