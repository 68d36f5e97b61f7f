"""What registering viewsets adds to a management command that lists no tools."""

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


def run(options: Options) -> None:
    runs = 3 if options.quick else 9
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
    report.heading("Start-up")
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
    env = {**os.environ, "DJANGO_SETTINGS_MODULE": "settings"}
    command = [sys.executable, "manage.py", *arguments]
    done = subprocess.run(command, cwd=project, env=env, capture_output=True, text=True)
    if done.returncode:
        raise RuntimeError(f"manage.py {arguments[0]} failed:\n{done.stderr[-3000:]}")
    return done.stdout
