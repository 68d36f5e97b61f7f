from importlib import import_module

from django.apps import AppConfig
from django.conf import settings


class DeskConfig(AppConfig):
    name = "tests.site.desk"

    def ready(self):
        """CONSTANTS shortens a wait that a test cannot afford, or lengthens one it would race."""
        for target, value in getattr(settings, "CONSTANTS", {}).items():
            module, _, name = target.rpartition(".")
            assert hasattr(import_module(module), name)
            setattr(import_module(module), name, value)
