"""The actions of `manage.py mcp`, a module for each subject."""
