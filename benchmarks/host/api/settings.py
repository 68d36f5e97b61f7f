from benchmarks.host import settings as host
from benchmarks.host.settings import *  # noqa: F403
from benchmarks.workload import ROWS

ROOT_URLCONF = "benchmarks.host.api.urls"
INSTALLED_APPS = [*host.INSTALLED_APPS, "rest_framework", "benchmarks.host.api"]
REST_FRAMEWORK = {
    "DEFAULT_AUTHENTICATION_CLASSES": ["mcp_tools.auth.TokenAuthentication"],
    "DEFAULT_PERMISSION_CLASSES": ["rest_framework.permissions.IsAuthenticated"],
    "DEFAULT_PAGINATION_CLASS": "rest_framework.pagination.PageNumberPagination",
    "PAGE_SIZE": ROWS,
}
