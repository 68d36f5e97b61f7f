"""What sending a file by link, and attaching it through the admin, costs in memory and tokens."""

import asyncio
import hashlib
import http.client
import json
import os
import sys
from contextlib import closing
from dataclasses import replace
from pathlib import Path
from urllib.parse import urlsplit

from benchmarks import report
from benchmarks.options import Options
from benchmarks.processes import PORT, Server, serve, uvicorn
from benchmarks.report import BYTES_PER_TOKEN
from benchmarks.sites import ROUTER, VIEW, Site, open_site
from benchmarks.wire import JSON, Client, expect, value_of

LARGE, SMALL = 100_000_000, 2_000_000
WSGI = "WSGI, under gunicorn"
SERVERS = {
    "`MCPRouter`, under uvicorn": uvicorn(ROUTER),
    "The view, under uvicorn": uvicorn(VIEW),
    WSGI: ["-m", "gunicorn", "-b", f"127.0.0.1:{PORT}", "django.core.wsgi:get_wsgi_application()"],
}


def run(options: Options) -> None:
    rows, large = [], os.urandom(LARGE)
    with open_site(sys.executable) as site:
        env = site.env(module="benchmarks.host.scans.settings")
        site.run("django", "migrate", "--run-syncdb", env=env)
        site.database.execute("UPDATE auth_user SET is_superuser = true")
        for name, command in SERVERS.items():
            report.progress(name)
            with serve(site.python, command, env) as server:
                Attachment(site, server, large[:1000]).send_and_use()  # So that no import counts.
                worker = _worker_of(server) if name == WSGI else server
                attachment = Attachment(site, server, large)
                figures = []
                for step in (attachment.send, attachment.use):
                    before, started = worker.reset_peak_kb(), worker.cpu_seconds()
                    step()
                    added = (worker.peak_kb() - before) / 1000
                    figures += [f"{added:.1f}", f"{worker.cpu_seconds() - started:.2f}"]
                rows.append([name, *figures])
                (small := Attachment(site, server, large[:SMALL])).send_and_use()
    report.heading("Uploads")
    report.paragraph(
        f"A file of {LARGE // 10**6} MB is sent to its link, and then attached to a new row "
        "through a `ModelAdmin`, on default settings and a storage on disk. Memory is the growth "
        "of the worker's peak RSS over its RSS before that step."
    )
    report.table(["Server", "Sending (MB)", "CPU (s)", "Attaching (MB)", "CPU (s)"], rows)
    report.paragraph(
        f"Attaching {SMALL // 10**6} MB costs {len(small.said) // BYTES_PER_TOKEN} tokens: both "
        "calls with their results, and the command with its reply. As base64 it would be "
        f"{SMALL * 4 // 3 // BYTES_PER_TOKEN:,}. A token is counted as {BYTES_PER_TOKEN} bytes."
    )


class Attachment:
    def __init__(self, site: Site, server: Server, content: bytes) -> None:
        self._site, self._port, self._content = site, server.port, content
        self.said = ""  # All that a model would write or read.

    def send_and_use(self) -> None:
        self.send()
        self.use()

    def send(self) -> None:
        self._ticket = ticket = self._call("request_upload", name="scan.pdf")
        with closing(http.client.HTTPConnection("127.0.0.1", self._port)) as connection:
            connection.request("PUT", urlsplit(ticket["url"]).path, self._content)
            reply = connection.getresponse().read().decode()
        expect(json.loads(reply).get("size"), len(self._content))
        self.said += ticket["command"] + reply

    def use(self) -> None:
        added = self._call("add_scans_document", file={"upload": self._ticket["upload"]})
        expect(added["uploads"][0]["sha256"], hashlib.sha256(self._content).hexdigest())
        name = self._site.value("SELECT file FROM scans_document ORDER BY id DESC LIMIT 1")
        saved = Path(self._site.folder, name)
        expect(saved.read_bytes() == self._content, True)
        saved.unlink()

    def _call(self, tool: str, **arguments: object) -> JSON:
        params = {"name": tool, "arguments": arguments}

        async def call() -> JSON:
            with closing(await Client(self._port, self._site.token).connect()) as client:
                return await client.request("tools/call", params)

        result = asyncio.run(call())
        self.said += json.dumps(params) + "".join(block["text"] for block in result["content"])
        value: JSON = value_of(result)
        return value


def _worker_of(server: Server) -> Server:
    (child,) = Path(f"/proc/{server.pid}/task/{server.pid}/children").read_text().split()
    return replace(server, pid=int(child))
