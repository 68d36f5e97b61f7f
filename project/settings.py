"""The demo shop. It is meant for loopback only."""

import os
from pathlib import Path

from django.core.management.utils import get_random_secret_key

from mcp_tools.oauth import TOOLKIT_SETTINGS

BASE_DIR = Path(__file__).resolve().parent.parent
DATA_DIR = Path(os.environ.get("DEMO_DATA", BASE_DIR / ".demo"))
DATA_DIR.mkdir(mode=0o700, exist_ok=True)

if not (key_file := DATA_DIR / "secret-key").exists():
    key_file.write_text(get_random_secret_key())
SECRET_KEY = key_file.read_text()

DEBUG = True
ALLOWED_HOSTS = ["127.0.0.1", "localhost"]
ROOT_URLCONF = "project.urls"
STATIC_URL = "static/"
MEDIA_ROOT = DATA_DIR / "media"
TIME_ZONE = "UTC"
LOGIN_URL = "login"
LOGIN_REDIRECT_URL = "home"
DEFAULT_AUTO_FIELD = "django.db.models.BigAutoField"
DATABASES = {
    "default": {
        "ENGINE": "django.db.backends.sqlite3",
        "NAME": DATA_DIR / "db.sqlite3",
        # So that staff's saves wait while an agent writes, instead of failing.
        "OPTIONS": {"transaction_mode": "IMMEDIATE", "timeout": 20},
    }
}

INSTALLED_APPS = [
    "django.contrib.admin",
    "django.contrib.auth",
    "django.contrib.contenttypes",
    "django.contrib.sessions",
    "django.contrib.messages",
    "django.contrib.staticfiles",
    "oauth2_provider",
    "mcp_tools",
    "project.shop",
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
        "DIRS": [BASE_DIR / "templates"],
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

MCP_TOOLS = {
    "NAME": "Corner Shop",
    "INSTRUCTIONS": "A small shop's products, customers and orders. Prices are in euros.",
    "AUTHENTICATION_CLASSES": [
        "mcp_tools.auth.TokenAuthentication",
        "mcp_tools.oauth.authentication.OAuthAuthentication",
    ],
    "SELF_SERVICE_TOKENS": True,
}
OAUTH2_PROVIDER = {**TOOLKIT_SETTINGS}
