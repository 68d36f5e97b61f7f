from benchmarks.host import settings as host
from benchmarks.host.settings import *  # noqa: F403

INSTALLED_APPS = [*host.INSTALLED_APPS, "benchmarks.host.ninja_api"]
ROOT_URLCONF = "benchmarks.host.ninja_api.urls"
