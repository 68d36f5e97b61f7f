import os

SECRET_KEY = os.urandom(32).hex()
ALLOWED_HOSTS = ["127.0.0.1", "localhost"]
ROOT_URLCONF = "mcp_tools.urls"
INSTALLED_APPS = [
    "django.contrib.auth",
    "django.contrib.contenttypes",
    "mcp_tools",
    "tests.conformance",
]
DATABASES = {
    "default": {"ENGINE": "django.db.backends.sqlite3", "NAME": os.environ["CONFORMANCE_DATABASE"]}
}
MCP_TOOLS = {"NAME": "conformance", "ALLOW_ANONYMOUS": True}
