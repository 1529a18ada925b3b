"""All of Kubernetes: the resources, their client, the operator, and what runs in the pods."""
