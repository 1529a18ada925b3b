"""What a job is, and the folder that remembers it."""
