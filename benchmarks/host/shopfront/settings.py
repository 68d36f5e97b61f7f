from benchmarks.host import settings as host
from benchmarks.host.settings import *  # noqa: F403

INSTALLED_APPS = [*host.INSTALLED_APPS, "benchmarks.host.shopfront"]
ROOT_URLCONF = "benchmarks.host.shopfront.urls"
