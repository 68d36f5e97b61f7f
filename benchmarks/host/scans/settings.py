import os

from benchmarks.host import settings as host
from benchmarks.host.settings import *  # noqa: F403

INSTALLED_APPS = [*host.INSTALLED_APPS, "benchmarks.host.scans"]
MEDIA_ROOT = os.environ["BENCHMARK_FOLDER"]
