"""A Django project and its one app, configured by the environment that sites.py sets."""
