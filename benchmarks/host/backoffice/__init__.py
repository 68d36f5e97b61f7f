"""An admin of the products, served both at its URL and as tools."""
