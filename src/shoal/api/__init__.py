"""What the command line does, from Python, wherever the job runs."""
