"""One tool call, top to bottom. It needs no event loop, no HTTP and no connection."""
