"""The authenticated messages between clients, coordinator, agents and replicas."""
