"""What the tools that are made from an API, an admin or a model have in common."""
