"""Handles on the jobs in a cluster."""
