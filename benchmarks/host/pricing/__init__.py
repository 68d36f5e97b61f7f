"""Articles with SKUs and prices, whose admin is served as tools."""
