"""A site as startproject makes it, with a custom user model.

SITE_SETTINGS, a JSON object, overrides any of these for a server that a test starts.
"""

import json
import os
import tempfile
from pathlib import Path

import dj_database_url

from mcp_tools.oauth import TOOLKIT_SETTINGS

FOLDER = Path(os.environ.get("SITE_FOLDER") or tempfile.gettempdir())
SECRET_KEY = os.environ.get("SITE_SECRET_KEY") or os.urandom(32).hex()
ALLOWED_HOSTS = ["127.0.0.1", "localhost"]
ROOT_URLCONF = "tests.site.urls"
AUTH_USER_MODEL = "desk.Member"
PASSWORD_HASHERS = ["django.contrib.auth.hashers.MD5PasswordHasher"]
LOGIN_URL = "login"
STATIC_URL = "/static/"
MEDIA_URL = "/media/"
STORAGES = {
    "default": {"BACKEND": "django.core.files.storage.InMemoryStorage"},
    "staticfiles": {"BACKEND": "django.contrib.staticfiles.storage.StaticFilesStorage"},
}
TIME_ZONE = "Europe/Lisbon"
DEFAULT_AUTO_FIELD = "django.db.models.BigAutoField"
DATABASES = {"default": dj_database_url.config(default="sqlite://:memory:")}
if DATABASES["default"]["ENGINE"].endswith("mysql"):
    import pymysql

    pymysql.install_as_MySQLdb()

INSTALLED_APPS = [
    "django.contrib.admin",
    "django.contrib.auth",
    "django.contrib.contenttypes",
    "django.contrib.sessions",
    "django.contrib.messages",
    "django.contrib.staticfiles",
    "oauth2_provider",
    "mcp_tools",
    "tests.site.desk",
]
MIDDLEWARE = [
    "django.middleware.security.SecurityMiddleware",
    "django.contrib.sessions.middleware.SessionMiddleware",
    "django.middleware.common.CommonMiddleware",
    "django.middleware.csrf.CsrfViewMiddleware",
    "django.contrib.auth.middleware.AuthenticationMiddleware",
    "django.contrib.messages.middleware.MessageMiddleware",
    "django.middleware.clickjacking.XFrameOptionsMiddleware",
]
TEMPLATES = [
    {
        "BACKEND": "django.template.backends.django.DjangoTemplates",
        "APP_DIRS": True,
        "OPTIONS": {
            "context_processors": [
                "django.template.context_processors.request",
                "django.contrib.auth.context_processors.auth",
                "django.contrib.messages.context_processors.messages",
            ]
        },
    }
]
LOGGING = {
    "version": 1,
    "disable_existing_loggers": False,
    "handlers": {"console": {"class": "logging.StreamHandler", "level": "ERROR"}},
    "root": {"handlers": ["console"]},
}
OAUTH2_PROVIDER = {**TOOLKIT_SETTINGS, "CIMD_METADATA_FETCHER": "tests.site.stand_ins.Documents"}

_overrides = json.loads(os.environ.get("SITE_SETTINGS", "{}"))
MIDDLEWARE += _overrides.pop("MORE_MIDDLEWARE", [])
INSTALLED_APPS += _overrides.pop("MORE_APPS", [])
for _alias, _options in _overrides.pop("MORE_DATABASES", {}).items():
    _url = _options.pop("URL", None)
    DATABASES[_alias] = {**dj_database_url.parse(_url), **_options} if _url else {}
DATABASES["default"].update(_overrides.pop("DATABASE", {}))
globals().update(_overrides)
