"""YAML that users write, checked against a schema, with errors that name the line."""
