"""An HTTP API's operation as a tool, whichever framework serves it."""
