"""Settings for the demo with a tool that takes a file, so that request_upload is listed."""

from project.settings import *  # noqa: F403
from project.settings import INSTALLED_APPS

INSTALLED_APPS = [*INSTALLED_APPS, "tests.site.scans"]
