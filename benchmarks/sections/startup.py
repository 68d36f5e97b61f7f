"""What the app adds to django.setup(), and what viewsets add to a command that lists no tools."""

import os
import statistics
import subprocess
import sys
import tempfile
import time
from pathlib import Path

from benchmarks import report
from benchmarks.generated_project import write_project
from benchmarks.options import Options

VIEWSETS = 50
MAX_SECONDS = 0.5
MAX_RATIO = 2

# An installed package has its bytecode.
_ENVIRONMENT = {**os.environ, "PYTHONDONTWRITEBYTECODE": ""}
_TOOL = '''
from mcp_tools import tool

@tool
def add(a: int, b: int) -> int:
    """Add two numbers."""
    return a + b
'''
_SETUP = """
import sys, time, django, django.conf

stock = "admin auth contenttypes sessions messages staticfiles".split()
django.conf.settings.configure(
    INSTALLED_APPS=[*(f"django.contrib.{app}" for app in stock), *sys.argv[1:]],
    DATABASES={"default": {"ENGINE": "django.db.backends.sqlite3", "NAME": ":memory:"}},
)
django.setup()
print(time.process_time())
"""


def run(options: Options) -> None:
    runs = 3 if options.quick else 9
    report.heading("Start-up")
    _report_setup(runs)
    _report_viewsets(runs)


def _report_setup(runs: int) -> None:
    report.progress("Timing django.setup()")
    with tempfile.TemporaryDirectory(prefix="mcp-benchmark-") as folder:
        Path(folder, "shop").mkdir()
        Path(folder, "shop/tools.py").write_text(_TOOL)

        def measure(*apps: str) -> float:
            command = [sys.executable, "-c", _SETUP, *apps]
            return float(subprocess.check_output(command, cwd=folder, env=_ENVIRONMENT))

        # The first pair compiles the bytecode.
        pairs = [(measure(), measure("mcp_tools", "shop")) for _ in range(runs + 1)][1:]
    stock, ours = map(statistics.median, zip(*pairs, strict=True))
    report.paragraph(
        f"CPU time of a process that runs `django.setup()`, the median of {runs} alternating runs."
    )
    report.table(
        ["Project", "Time (ms)"],
        [
            ["As `startproject` makes it", f"{stock * 1e3:,.0f}"],
            ["With this app and one tool", f"{ours * 1e3:,.0f}"],
        ],
    )
    target = f"`django.setup()` costs at most {MAX_RATIO}x a stock project's"
    report.targets([(target, f"{ours / stock:.2f}x", ours / stock <= MAX_RATIO)])


def _report_viewsets(runs: int) -> None:
    report.progress("Timing manage.py check")
    with tempfile.TemporaryDirectory(prefix="mcp-benchmark-") as folder:
        plain, registered = projects = Path(folder, "plain"), Path(folder, "registered")
        times: dict[Path, list[float]] = {project: [] for project in projects}
        for project in projects:
            write_project(project, VIEWSETS, register=project is registered)
            _time_check(project)  # Compiles the bytecode.
        for project in projects * runs:
            times[project].append(_time_check(project))
        script = "from mcp_tools import registry; print(len(registry.tools))"
        tools = {each: int(_manage(each, "shell", "-v0", "-c", script)) for each in projects}
    without, with_them = (statistics.median(times[project]) for project in projects)
    report.paragraph(
        f"Wall time of `manage.py check`, the median of {runs} alternating runs. Both projects "
        f"install the app and route {VIEWSETS} `ModelViewSet`s, each with its own model and "
        "serializer. Every fifth has a custom action."
    )
    report.table(
        ["Viewsets", "Tools", "Time (ms)"],
        [
            ["Not registered", tools[plain], f"{without * 1e3:,.0f}"],
            ["Registered with `register_viewset`", tools[registered], f"{with_them * 1e3:,.0f}"],
        ],
    )
    added = with_them - without
    target = f"{VIEWSETS} viewsets add under {MAX_SECONDS} s"
    report.targets([(target, f"{added:+.2f} s", added < MAX_SECONDS)])


def _time_check(project: Path) -> float:
    started = time.perf_counter()
    _manage(project, "check")
    return time.perf_counter() - started


def _manage(project: Path, *arguments: str) -> str:
    env = {**_ENVIRONMENT, "DJANGO_SETTINGS_MODULE": "settings"}
    command = [sys.executable, "manage.py", *arguments]
    done = subprocess.run(command, cwd=project, env=env, capture_output=True, text=True)
    if done.returncode:
        raise RuntimeError(f"manage.py {arguments[0]} failed:\n{done.stderr[-3000:]}")
    return done.stdout
