from benchmarks.host import settings as host
from benchmarks.host.settings import *  # noqa: F403

ROOT_URLCONF = "benchmarks.host.backoffice.urls"
INSTALLED_APPS = [*host.INSTALLED_APPS, "benchmarks.host.backoffice"]
