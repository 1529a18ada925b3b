"""Tracked state on disk or in an object store."""
