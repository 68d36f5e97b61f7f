"""Markdown goes to standard output, and progress to standard error."""

import os
import platform
import re
import subprocess
import sys
import textwrap
from collections.abc import Iterable, Sequence
from pathlib import Path

_VERSIONS_SCRIPT = """
import importlib.metadata, platform, sys
versions = (f"{name} {importlib.metadata.version(name)}" for name in sys.argv[1:])
print(f"Python {platform.python_version()}", *versions, sep=", ")
"""

BYTES_PER_TOKEN = 4


def progress(message: str) -> None:
    print(f"... {message}", file=sys.stderr, flush=True)


def heading(text: str, level: int = 2) -> None:
    print(f"{'#' * level} {text}\n", flush=True)


def paragraph(text: str) -> None:
    print(textwrap.fill(text, 100, break_on_hyphens=False), end="\n\n", flush=True)


def table(header: Sequence[str], rows: Iterable[Sequence[object]]) -> None:
    """The first column names the row. The others hold figures, so they align right."""
    rule = ["---", *["---:"] * (len(header) - 1)]
    for row in (header, rule, *rows):
        print("|", " | ".join(map(str, row)), "|")
    print(flush=True)


def hardware() -> str:
    model = re.search(r"model name\s*: (.+)", Path("/proc/cpuinfo").read_text())
    memory = os.sysconf("SC_PAGE_SIZE") * os.sysconf("SC_PHYS_PAGES") / 2**30
    return (
        f"{model[1] if model else platform.machine()}, {len(os.sched_getaffinity(0))} cores, "
        f"{memory:.0f} GB, {platform.system()} {platform.release()}"
    )


def versions(python: str, packages: Iterable[str]) -> str:
    return subprocess.check_output([python, "-c", _VERSIONS_SCRIPT, *packages], text=True).strip()
