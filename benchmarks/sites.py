"""The host project, on a PostgreSQL server of its own."""

import json
import os
import subprocess
import tempfile
from collections.abc import Iterator, Mapping
from contextlib import AbstractContextManager, contextmanager
from dataclasses import dataclass, replace
from pathlib import Path
from typing import Any, LiteralString

import psycopg
from psycopg import sql

from benchmarks import ROOT
from benchmarks.processes import Server, serve, uvicorn
from tests.support.services import Postgres

ROUTER, VIEW = "benchmarks.host.asgi:router", "benchmarks.host.asgi:view"
RELEASE = "afe01b4"


@dataclass
class Site:
    python: str
    folder: str
    database: psycopg.Connection[tuple[Any, ...]]
    token: str = ""
    database_name: str = "postgres"
    code: Path = ROOT  # Its processes start here, and so import the mcp_tools that is here.

    def env(
        self,
        settings: Mapping[str, object] | None = None,
        *,
        tools: int = 0,
        module: str = "benchmarks.host.settings",
    ) -> dict[str, str]:
        """`settings` becomes MCP_TOOLS. With `tools`, that many replace the usual few."""
        return {
            **os.environ,
            "DJANGO_SETTINGS_MODULE": module,
            "PYTHONPATH": str(ROOT),
            "BENCHMARK_DATABASE": self.database_name,
            "BENCHMARK_DATABASE_PORT": str(self.database.info.port),
            "BENCHMARK_FOLDER": self.folder,
            "BENCHMARK_SETTINGS": json.dumps(settings or {}),
            "BENCHMARK_TOOLS": str(tools),
        }

    def run(self, module: str, *arguments: str, env: Mapping[str, str] | None = None) -> str:
        command = [self.python, "-m", module, *arguments]
        env = env or self.env()
        return subprocess.check_output(command, env=env, cwd=self.code, text=True).strip()

    def serve(
        self, application: str, settings: Mapping[str, object] | None = None
    ) -> AbstractContextManager[Server]:
        return serve(self.python, uvicorn(application), self.env(settings), cwd=self.code)

    def twin(self, *, sqlite: bool, released: bool) -> "Site":
        """The same project with a database of its own, and perhaps on the first release."""
        name = "released" if released else "current"
        if sqlite:
            name += ".sqlite3"
        else:
            self.database.execute(sql.SQL("CREATE DATABASE {}").format(sql.Identifier(name)))
        twin = replace(self, database_name=name, code=self._release() if released else ROOT)
        twin.token = twin.run("benchmarks.host.seed")
        return twin

    def _release(self) -> Path:
        folder = Path(self.folder, RELEASE)
        folder.mkdir(exist_ok=True)
        archive = subprocess.check_output(["git", "archive", RELEASE, "mcp_tools"], cwd=ROOT)
        subprocess.run(["tar", "-x"], input=archive, cwd=folder, check=True)
        return folder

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
