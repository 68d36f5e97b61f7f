"""A DRF API over the products, served both at its URL and as tools."""
