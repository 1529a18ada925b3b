"""Hugging Face's Trainer and Lightning on the step's driver."""
