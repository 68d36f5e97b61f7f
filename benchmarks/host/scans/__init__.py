"""Documents with a file, whose admin is served as tools."""
