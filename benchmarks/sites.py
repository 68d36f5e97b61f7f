"""The host project, on a PostgreSQL server of its own."""

import json
import os
import subprocess
import tempfile
from collections.abc import Iterator, Mapping
from contextlib import AbstractContextManager, contextmanager
from dataclasses import dataclass, replace
from typing import Any, LiteralString

import psycopg

from benchmarks import ROOT
from benchmarks.processes import Server, serve, uvicorn
from tests.support.services import Postgres

ROUTER, VIEW = "benchmarks.host.router:application", "benchmarks.host.view:application"


@dataclass
class Site:
    python: str
    folder: str
    database: psycopg.Connection[tuple[Any, ...]]
    token: str = ""
    database_name: str = "postgres"

    def env(
        self,
        settings: Mapping[str, object] | None = None,
        *,
        tools: int = 0,
        module: str = "benchmarks.host.settings",
        own_middleware: bool = False,
    ) -> dict[str, str]:
        """`settings` becomes MCP_TOOLS. With `tools`, that many replace the usual few."""
        return {
            **os.environ,
            "DJANGO_SETTINGS_MODULE": module,
            "PYTHONPATH": str(ROOT),
            "BENCHMARK_DATABASE": self.database_name,
            "BENCHMARK_DATABASE_PORT": str(self.database.info.port),
            "BENCHMARK_FOLDER": self.folder,
            "BENCHMARK_OWN_MIDDLEWARE": "yes" if own_middleware else "",
            "BENCHMARK_SETTINGS": json.dumps(settings or {}),
            "BENCHMARK_TOOLS": str(tools),
        }

    def run(self, module: str, *arguments: str, env: Mapping[str, str] | None = None) -> str:
        command = [self.python, "-m", module, *arguments]
        env = env or self.env()
        return subprocess.check_output(command, env=env, cwd=ROOT, text=True).strip()

    def serve(
        self, application: str, settings: Mapping[str, object] | None = None
    ) -> AbstractContextManager[Server]:
        return serve(self.python, uvicorn(application), self.env(settings))

    def on_sqlite(self) -> "Site":
        twin = replace(self, database_name="db.sqlite3")
        twin.token = twin.run("benchmarks.host.seed")
        return twin

    def value(self, query: LiteralString) -> Any:
        return self.database.execute(query).fetchall()[0][0]

    def postgres_version(self) -> str:
        return str(self.value("SHOW server_version").split()[0])

    def connections(self) -> int:
        """Those of the servers, counting the idle ones in their pools."""
        count: int = self.value(
            "SELECT count(*) FROM pg_stat_activity "
            "WHERE backend_type = 'client backend' AND pid <> pg_backend_pid()"
        )
        return count


@contextmanager
def open_site(python: str) -> Iterator[Site]:
    with (
        tempfile.TemporaryDirectory(prefix="mcp-benchmark-") as folder,
        Postgres() as postgres,
        psycopg.connect(postgres.url, autocommit=True) as database,
    ):
        site = Site(python, folder, database)
        site.token = site.run("benchmarks.host.seed")
        yield site
