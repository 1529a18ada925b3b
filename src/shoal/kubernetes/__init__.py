"""What the client, the operator and a job's pods agree on, and their way to the API server."""
