"""Django forms: their fields as a schema, and arguments as what their widgets would post."""
