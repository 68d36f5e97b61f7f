"""`startproject`'s apps and middleware, with DEBUG off and a pool of PostgreSQL connections."""

import json
import os

SECRET_KEY = "benchmark"
ALLOWED_HOSTS = ["127.0.0.1", "testserver"]
ROOT_URLCONF = "benchmarks.host.urls"
STATIC_URL = "static/"
TIME_ZONE = "UTC"
DEFAULT_AUTO_FIELD = "django.db.models.BigAutoField"

INSTALLED_APPS = [
    "django.contrib.admin",
    "django.contrib.auth",
    "django.contrib.contenttypes",
    "django.contrib.sessions",
    "django.contrib.messages",
    "django.contrib.staticfiles",
    "mcp_tools",
    "benchmarks.host",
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
if os.environ["BENCHMARK_OWN_MIDDLEWARE"]:
    MIDDLEWARE.append("benchmarks.host.middleware.request_id")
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
DATABASES = {
    "default": {
        "ENGINE": "django.db.backends.postgresql",
        "HOST": "127.0.0.1",
        "PORT": os.environ["BENCHMARK_DATABASE_PORT"],
        "NAME": os.environ["BENCHMARK_DATABASE"],
        "USER": "postgres",
        "OPTIONS": {"pool": {"min_size": 4, "max_size": 40}},
    }
}
if (_name := os.environ["BENCHMARK_DATABASE"]).endswith(".sqlite3"):
    _path = os.path.join(os.environ["BENCHMARK_FOLDER"], _name)
    DATABASES = {"default": {"ENGINE": "django.db.backends.sqlite3", "NAME": _path}}
# With DEBUG off, Django would only mail its errors.
LOGGING = {
    "version": 1,
    "disable_existing_loggers": False,
    "handlers": {"console": {"class": "logging.StreamHandler"}},
    "root": {"handlers": ["console"], "level": "WARNING"},
}

MCP_TOOLS = json.loads(os.environ["BENCHMARK_SETTINGS"])
