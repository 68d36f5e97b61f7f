"""Calls that outlive their request: background work, and approval by someone else."""
