"""One module for each section of the report. Each has a `run(options)`."""
