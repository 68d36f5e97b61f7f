"""What showing the demo shop's orders costs the model, with a view and without.

It measures in a process of its own, as `python -m benchmarks.sections.views`.
"""

import io
import json
import os
import subprocess
import sys
import tempfile
import time
from collections.abc import Iterator

from benchmarks import ROOT, report
from benchmarks.options import Options
from benchmarks.report import BYTES_PER_TOKEN

ORDERS = 5_000
SQL = "SELECT id, customer, status, placed_at FROM shop_order LIMIT {}"


def run(options: Options) -> None:
    report.heading("Views")
    with tempfile.TemporaryDirectory(prefix="mcp-benchmark-") as folder:
        env = {**os.environ, "DEMO_DATA": folder, "DJANGO_SETTINGS_MODULE": "project.settings"}
        rows = json.loads(
            subprocess.check_output([sys.executable, "-m", __name__], env=env, cwd=ROOT)
        )
    report.paragraph(
        f"Four columns of the demo's orders, on SQLite. A token is {BYTES_PER_TOKEN} bytes of a "
        "definition, or of a result's text. CPU is the least of three runs."
    )
    report.table(["Work", "Client", "Tokens", "CPU (s)"], rows)


def _measure() -> Iterator[list[str]]:
    from django.contrib.auth.models import User
    from django.core.management import call_command

    from mcp_tools.protocol.clients import UI_EXTENSION, UI_TYPE
    from mcp_tools.schemas.results import json_text
    from mcp_tools.testing import MCPClient

    def tokens(text: str) -> str:
        return f"{len(text.encode()) // BYTES_PER_TOKEN:,}"

    call_command("migrate", verbosity=0)
    call_command("prepare_demo", orders=ORDERS, stdout=io.StringIO())
    user, offer = User.objects.get(username="admin"), {UI_EXTENSION: {"mimeTypes": [UI_TYPE]}}
    for kind, client, show, counts in [
        ("Without views", MCPClient(user), {}, [500]),
        (
            "With views",
            MCPClient(user, capabilities={"extensions": offer}),
            {"show": "table"},
            [500, ORDERS],
        ),
    ]:
        tools = [each for each in client.request("tools/list")["tools"] if "_data" in each["name"]]
        yield ["Listing the two query tools", kind, tokens(json_text(tools)), ""]
        for count in counts:
            params = {"name": "query_data", "arguments": {"sql": SQL.format(count), **show}}
            times = []
            for _ in range(3):
                started = time.process_time()
                result = client.request("tools/call", params)
                times.append(time.process_time() - started)
            text = result["content"][0]["text"]
            if result.get("isError"):
                sys.exit(text)
            yield [f"{count:,} rows", kind, tokens(text), f"{min(times):.2f}"]


if __name__ == "__main__":
    import django

    django.setup()
    print(json.dumps(list(_measure())))
