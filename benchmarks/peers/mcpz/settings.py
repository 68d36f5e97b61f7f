from benchmarks.host import settings as host
from benchmarks.host.settings import *  # noqa: F403

ROOT_URLCONF = "benchmarks.peers.mcpz.urls"
INSTALLED_APPS = [
    *(app for app in host.INSTALLED_APPS if app != "mcp_tools"),
    "django_mcpz",
    "django_mcpz.bearer_tokens",
]
