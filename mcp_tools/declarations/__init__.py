"""What a project writes in tools.py, and the contracts derived from it."""
