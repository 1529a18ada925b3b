"""How replicas agree, and how they add their gradients in one fixed order."""
