"""pretalx as it comes, with this app added, and with nothing that reaches another machine."""

import os
import tempfile

FOLDER = tempfile.TemporaryDirectory()
os.environ |= {
    "PRETALX_CONFIG_FILE": os.devnull,
    "PRETALX_DATA_DIR": FOLDER.name,
    "PRETALX_FILESYSTEM_STATIC": FOLDER.name,
    "PRETALX_SITE_URL": "http://testserver",
    "PRETALX_REDIS_SESSIONS": "False",
}

from pretalx.settings import *  # noqa: E402, F403
from pretalx.settings import CACHES, DATABASES, INSTALLED_APPS, STORAGES  # noqa: E402

INSTALLED_APPS = [*INSTALLED_APPS, "mcp_tools", "tests.sites.conference"]
ROOT_URLCONF = "tests.sites.conference.urls"
CACHES = {alias: {"BACKEND": "django.core.cache.backends.locmem.LocMemCache"} for alias in CACHES}
EMAIL_BACKEND = "django.core.mail.backends.locmem.EmailBackend"
PASSWORD_HASHERS = ["django.contrib.auth.hashers.MD5PasswordHasher"]
VITE_IGNORE = True
STORAGES["staticfiles"] = {"BACKEND": "django.contrib.staticfiles.storage.StaticFilesStorage"}
# A file, so that the router's threads share it.
DATABASES["default"]["TEST"] = {"NAME": f"{FOLDER.name}/test.sqlite3", "MIGRATE": False}
