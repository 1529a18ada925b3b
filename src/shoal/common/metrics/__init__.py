"""What a script logs, in its output folder: each step once, whoever led."""
