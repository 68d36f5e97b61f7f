"""Watching the statements that some code runs, and holding them in a transaction."""
