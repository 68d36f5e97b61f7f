"""What register_admin() costs a site with many models: at start-up, and for each list of tools."""

import json
import os
import statistics
import subprocess
import sys
import tempfile
from pathlib import Path

from benchmarks import report
from benchmarks.options import Options

MODELS = 100
MAX_SECONDS = 0.2

_SETTINGS = """
SECRET_KEY = "benchmark"
ROOT_URLCONF = "records.urls"
INSTALLED_APPS = [
    *(f"django.contrib.{app}" for app in ("admin", "auth", "contenttypes", "messages", "sessions")),
    "mcp_tools",
    "records",
]
MIDDLEWARE = [
    "django.contrib.sessions.middleware.SessionMiddleware",
    "django.contrib.auth.middleware.AuthenticationMiddleware",
    "django.contrib.messages.middleware.MessageMiddleware",
    "records.urls.count_requests",
]
DATABASES = {"default": {"ENGINE": "django.db.backends.sqlite3", "NAME": ":memory:"}}
DEFAULT_AUTO_FIELD = "django.db.models.BigAutoField"
"""
_MODEL = """
class Record{n}(models.Model):
    owner = models.ForeignKey("auth.User", models.CASCADE)
    name = models.CharField(max_length=100)
    state = models.CharField(max_length=10, choices=[("open", "Open"), ("closed", "Closed")])
    price = models.DecimalField(max_digits=8, decimal_places=2)
    due = models.DateField(null=True, blank=True)
"""
_ADMIN = """
from django.apps import apps
from django.contrib import admin

admin.site.register(
    apps.get_app_config("records").get_models(),
    list_display=["name", "state", "due"],
    list_filter=["state", "owner", "due"],
    search_fields=["name"],
)
"""
_URLS = """
from django.contrib import admin
from django.urls import include, path

urlpatterns = [path("admin/", admin.site.urls), path("", include("mcp_tools.urls"))]
requests = []


def count_requests(get_response):
    return lambda request: requests.append(request.path) or get_response(request)
"""
_MEASURE = """
import json, statistics, time
import django

django.setup()
from django.contrib.auth.models import User
from django.core.management import call_command
from django.db import connection
from django.test.utils import CaptureQueriesContext
from django.urls import reverse
from mcp_tools import registry
from mcp_tools.testing import MCPClient
from records.urls import requests


def measure(work):
    requests.clear()
    with CaptureQueriesContext(connection) as queries:
        started = time.process_time()
        work()
        return time.process_time() - started, len(requests), len(queries)


def start():
    from mcp_tools.modeladmin import register_admin

    register_admin(writes=True)
    return registry.tools


reverse("admin:index")  # The site reads its URLs with or without tools.
figures = {"start": measure(start), "tools": len(registry.tools)}
call_command("migrate", run_syncdb=True, verbosity=0, skip_checks=True)
client = MCPClient(User.objects.create_superuser("boss"))
figures["first"] = measure(lambda: client.request("tools/list"))
figures["warm"] = statistics.median(measure(lambda: client.request("tools/list")) for _ in range(9))
assert len(client.request("tools/list")["tools"]) == figures["tools"]
print(json.dumps(figures))
"""
_ROWS = {
    "start": "Start-up: importing it, and declaring the tools",
    "first": "The first `tools/list`",
    "warm": "A later `tools/list`",
}


def run(options: Options) -> None:
    runs = 1 if options.quick else 5
    report.progress(f"Opening an admin with {MODELS} models")
    with tempfile.TemporaryDirectory(prefix="mcp-benchmark-") as folder:
        _write_project(Path(folder))
        results = [_measure(Path(folder)) for _ in range(runs)]
    medians = {
        step: [statistics.median(each) for each in zip(*(r[step] for r in results), strict=True)]
        for step in _ROWS
    }
    report.heading("An admin as tools")
    report.paragraph(
        f"`register_admin(writes=True)` on {MODELS} models gives a superuser "
        f"{results[0]['tools']} tools. CPU time, on SQLite, the median of {runs} runs."
    )
    report.table(
        ["Step", "Time (ms)", "Requests to the site", "Queries"],
        [[_ROWS[step], f"{time * 1e3:,.0f}", *counts] for step, (time, *counts) in medians.items()],
    )
    (seconds, _, queries), requests = medians["start"], medians["warm"][1]
    report.targets(
        [
            ("Start-up makes no query", str(queries), queries == 0),
            (f"Start-up adds under {MAX_SECONDS} s", f"{seconds:.2f} s", seconds < MAX_SECONDS),
            ("A later list makes at most 2 requests", str(requests), requests <= 2),
        ]
    )


def _write_project(folder: Path) -> None:
    models = "".join(_MODEL.format(n=n) for n in range(MODELS))
    files = {
        "settings.py": _SETTINGS,
        "measure.py": _MEASURE,
        "records/__init__.py": "",
        "records/models.py": f"from django.db import models\n{models}",
        "records/admin.py": _ADMIN,
        "records/urls.py": _URLS,
    }
    (folder / "records").mkdir()
    for name, source in files.items():
        (folder / name).write_text(source)


def _measure(folder: Path) -> dict[str, list[float]]:
    env = {**os.environ, "DJANGO_SETTINGS_MODULE": "settings"}
    command = [sys.executable, "measure.py"]
    done = subprocess.run(command, cwd=folder, env=env, capture_output=True, text=True)
    if done.returncode:
        raise RuntimeError(f"The measurement failed:\n{done.stderr[-3000:]}")
    figures: dict[str, list[float]] = json.loads(done.stdout)
    return figures
