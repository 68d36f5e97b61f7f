"""What recording a call's changes costs, in time and in memory."""

import json
import sys

from benchmarks import report
from benchmarks.options import Options
from benchmarks.sites import open_site

WORK = {"save_one": "Load a row and `save()` it", "update_one": "`update()` one row"}


def run(options: Options) -> None:
    rounds = 4 if options.quick else 8
    with open_site(sys.executable) as site:
        report.progress("Calling tools that write")
        env = site.env({"THROTTLE": None})
        figures = json.loads(site.run("benchmarks.host.writes", site.token, str(rounds), env=env))
    report.heading("Recording changes")
    report.paragraph(
        "One call at a time, with a token, through the view and Django's test client, on "
        f"PostgreSQL. Each figure is the median of {rounds} rounds of 50 calls, which alternate "
        "between RECORD_CHANGES off and on. CPU time is Django's, without the database's."
    )
    table = []
    for name, (off, on) in figures["times"].items():
        for clock, label in [("cpu", "CPU"), ("wall", "Elapsed")]:
            added = on[clock] / off[clock] - 1
            times = [f"{each[clock] * 1e3:.2f}" for each in (off, on)]
            table.append([WORK[name], label, *times, f"{added:.0%}"])
    report.table(["Tool", "Time", "Off (ms)", "On (ms)", "Added"], table)
    report.table(
        ["Rows updated", "Listed", "Counted", "Python's peak memory (MB)"],
        [
            [
                f"{each['rows']:,}",
                f"{each['listed']:,}",
                f"{each['counted']:,}",
                f"{each['bytes'] / 1e6:.1f}",
            ]
            for each in figures["peaks"]
        ],
    )
