"""The environment in which every server of the comparison runs, ours included."""

import subprocess
import sys
import tomllib

from benchmarks import ROOT
from benchmarks.report import progress

FOLDER = ROOT / ".venv-benchmark"
REQUIREMENTS = ROOT / "benchmarks" / "requirements.txt"
OLDEST_PYTHON = (3, 11)


def prepare(base_python: str) -> str:
    """Build the environment, unless it is up to date, and return its interpreter."""
    python, stamp = str(FOLDER / "bin" / "python"), FOLDER / "built-from"
    project = tomllib.loads((ROOT / "pyproject.toml").read_text())["project"]
    recipe = f"{_version_of(base_python)}\n{project['dependencies']}\n{REQUIREMENTS.read_text()}"
    if not stamp.exists() or stamp.read_text() != recipe:
        progress(f"Installing the peers in {FOLDER.name}")
        install = ["install", "--quiet", "-r", str(REQUIREMENTS), "-e", str(ROOT)]
        subprocess.run([base_python, "-m", "venv", "--clear", str(FOLDER)], check=True)
        subprocess.run([python, "-m", "pip", *install], check=True, stdout=sys.stderr)
        stamp.write_text(recipe)
    return python


def _version_of(python: str) -> str:
    script = "import platform; print(platform.python_version())"
    try:
        version = subprocess.check_output([python, "-c", script], text=True).strip()
    except (OSError, subprocess.CalledProcessError) as error:
        sys.exit(f"Cannot run {python}: {error}. Pass a Python interpreter to --python.")
    if tuple(map(int, version.split(".")[:2])) < OLDEST_PYTHON:
        sys.exit(
            f"{python} is Python {version}, but mcp, fastmcp, django-mcpz and this package need "
            f"{'.'.join(map(str, OLDEST_PYTHON))} or later. Pass a newer one to --python."
        )
    return version
