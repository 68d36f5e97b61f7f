"""Requests to the host site, as the caller."""
