"""Which samples make a micro-batch, and how they are loaded."""
