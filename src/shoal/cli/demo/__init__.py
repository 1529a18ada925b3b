"""`shoal demo`: a calm run and a disturbed one, side by side."""
