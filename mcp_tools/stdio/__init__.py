"""The stdio transport: one client, which started this process, as one user."""
