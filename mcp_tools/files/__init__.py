"""Files as results: a small one is embedded, and a large one is kept behind a signed link."""
