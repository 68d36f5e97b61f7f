"""django-mcpz, in the host project: the same middleware, database and pool as ours."""
