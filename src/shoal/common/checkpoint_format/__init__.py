"""The names and the manifest of a checkpoint, which can be read without torch."""
