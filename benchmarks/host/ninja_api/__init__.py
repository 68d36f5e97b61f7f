"""The products through a django-ninja API, which is served as tools."""
