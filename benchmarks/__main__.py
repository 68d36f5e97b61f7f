"""Measure django-mcp-tools, and print the results as Markdown."""

import argparse
import signal
import sys
from pathlib import Path

from benchmarks import report
from benchmarks.options import Options
from benchmarks.sections import (
    admin,
    batches,
    changes,
    ninja,
    pages,
    peers,
    questions,
    streams,
    uploads,
    views,
)
from tests.support.services import find_program

SECTIONS = {
    "peers": peers.run,
    "streams": streams.run,
    "admin": admin.run,
    "changes": changes.run,
    "batches": batches.run,
    "questions": questions.run,
    "ninja": ninja.run,
    "pages": pages.run,
    "uploads": uploads.run,
    "views": views.run,
}
PACKAGES = ["django-mcp-tools", "django", "djangorestframework", "psycopg", "uvicorn", "mcp"]


def parse_arguments() -> tuple[list[str], Options]:
    parser = argparse.ArgumentParser(prog="python -m benchmarks", description=__doc__)
    parser.add_argument(
        "sections", nargs="*", metavar="SECTION", help=f"{', '.join(SECTIONS)} (default: all)"
    )
    parser.add_argument("--quick", action="store_true", help="a short run, with rough figures")
    group = parser.add_argument_group("for the peers section")
    group.add_argument(
        "--python", default=sys.executable, help="builds .venv-benchmark (default: this one)"
    )
    group.add_argument(
        "--row",
        action="append",
        default=[],
        dest="rows",
        metavar="PATTERN",
        help="run only matching rows, such as change/router or 'token/*'; can be repeated",
    )
    group.add_argument("--seconds", type=float, help="the length of each round")
    group.add_argument(
        "--profile",
        type=lambda text: Path(text).resolve(),
        metavar="FOLDER",
        help="run each server under cProfile, and write WORK-ROW.prof there",
    )
    arguments = vars(parser.parse_args())
    sections = arguments.pop("sections") or (["peers"] if arguments["rows"] else list(SECTIONS))
    if unknown := set(sections) - SECTIONS.keys():
        parser.error(f"there is no section {min(unknown)!r}. Choose from: {', '.join(SECTIONS)}.")
    return sections, Options(**arguments)


def main() -> None:
    sections, options = parse_arguments()
    if sys.platform != "linux":
        sys.exit("The benchmarks read CPU time and memory from /proc, so they need Linux.")
    if not find_program("pg_ctl"):
        sys.exit(
            "Install PostgreSQL's server programs. The benchmarks start a server of their own."
        )
    signal.signal(signal.SIGTERM, signal.default_int_handler)  # So that the servers are stopped.
    report.paragraph(f"{report.hardware()}. {report.versions(sys.executable, PACKAGES)}.")
    if options.quick:
        report.paragraph("This is a quick run: its figures are rough.")
    for name in sections:
        SECTIONS[name](options)


if __name__ == "__main__":
    main()
