"""The tracked state of a replica: captured, compared and restored without pickle."""
