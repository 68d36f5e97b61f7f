"""Real server processes for tests/site, each site with a database of its own."""

import json
import os
import secrets
import shutil
import signal
import sqlite3
import time
from contextlib import ExitStack, closing, suppress

import psycopg
import pytest

from tests.support.forks import ROOT, Parent, libraries, start_python
from tests.support.http import OverSocket
from tests.support.services import free_port, wait_for_port

DATABASE_URL = os.environ.get("DATABASE_URL", "")
REDIS_URL = os.environ.get("REDIS_URL", "")
ON_POSTGRES = DATABASE_URL.startswith("postgres")

needs_services = pytest.mark.skipif(
    not (ON_POSTGRES and REDIS_URL), reason="needs PostgreSQL and Redis: make test-services"
)

FAULTS = {"MORE_APPS": ["tests.site.faults"]}

COMMANDS = {
    # By default it closes an idle connection after five seconds, just as httpx may reuse it.
    "uvicorn": "uvicorn --host 127.0.0.1 --port {port} --no-access-log --timeout-keep-alive 3600 "
    "tests.site.asgi:{entry}",
    "daphne": "daphne -v 0 -b 127.0.0.1 -p {port} tests.site.asgi:{entry}",
    "gevent": "gunicorn -k gevent -b 127.0.0.1:{port} django.core.wsgi:get_wsgi_application()",
    "wsgi": "django runserver --noreload --skip-checks 127.0.0.1:{port}",
}


def eventually(condition):
    """Wait for something that must happen. The deadline is no measure: it only stops a hang."""
    deadline = time.monotonic() + 45
    while not (outcome := condition()):
        assert time.monotonic() < deadline, "It never happened."
        time.sleep(0.03)
    return outcome


def redis_bus(url=REDIS_URL, backend="channels_redis.core.RedisChannelLayer"):
    config = {"hosts": [url], "prefix": secrets.token_hex(4)}
    return {"CHANNEL_LAYERS": {"default": {"BACKEND": backend, "CONFIG": config}}}


class Sites:
    """Makes one database, and gives each site a copy."""

    def __init__(self, folders, postgres=DATABASE_URL if ON_POSTGRES else ""):
        self.folders, self.postgres, self._parents = folders, postgres, {}

    def __enter__(self):
        self.template = Site(self, None, {})
        if self.postgres:
            self.template.manage("migrate")
        else:
            self.template.create_tables()
        self.tokens = json.loads(self.template.python("-m", "tests.site.prepare"))
        return self

    def __exit__(self, *error):
        self.template.__exit__()
        for parent in self._parents.values():
            parent.close()

    def __call__(self, *, empty=False, **settings):
        return Site(self, None if empty else self.template, settings)

    def parent_of(self, site):
        key = site.env["SITE_SETTINGS"]
        if key not in self._parents:
            self._parents[key] = Parent(libraries().fork, "tests.support.loaded_site", env=site.env)
        return self._parents[key]


class Site:
    def __init__(self, sites, template, settings):
        self.sites, self.folder, self.servers = sites, sites.folders.mktemp("site"), []
        self.name, self._held = f"site_{secrets.token_hex(6)}", ExitStack()
        if sites.postgres:
            self.url = f"{sites.postgres.rpartition('/')[0]}/{self.name}"
            copy = f"TEMPLATE {template.name}" if template else ""
            self._administer(f"CREATE DATABASE {self.name} {copy}")
        else:
            self.url = f"sqlite:///{self.folder / 'db.sqlite3'}"
            if template:
                shutil.copy(template.folder / "db.sqlite3", self.folder)
        self.env = {
            **os.environ,
            "DATABASE_URL": self.url,
            "DJANGO_SETTINGS_MODULE": "tests.site.settings",
            "PYTHONPATH": str(ROOT),
            "SITE_FOLDER": str(self.folder),
            "SITE_SECRET_KEY": secrets.token_hex(32),
            "SITE_SETTINGS": json.dumps(settings),
        }

    def __enter__(self):
        return self

    def __exit__(self, *error):
        for server in self.servers:
            server.kill()
            print(server.log[-4000:])
        self._held.close()
        if self.sites.postgres:
            self._administer(f"DROP DATABASE {self.name} WITH (FORCE)")

    def start(self, *arguments, **streams):
        """A process whose apps are loaded already."""
        return self.sites.parent_of(self).fork(arguments, env=self.env, **streams)

    def python(self, *arguments):
        return self.sites.parent_of(self).run(*arguments, env=self.env)

    def manage(self, *arguments):
        return self.python("-m", "django", *arguments)

    def create_tables(self):
        """Those that are missing, straight from the models, as with pytest's --no-migrations."""
        self.python("-m", "tests.site.create_tables")

    def make_only_writers_wait(self):
        """For a site that shortens SQLite's timeout, which any slow commit or read could outlast.

        In WAL mode those hold nobody up. Nor does a close, while another connection is open.
        """
        if not self.sites.postgres:
            held = self._held.enter_context(closing(sqlite3.connect(self.folder / "db.sqlite3")))
            held.executescript("PRAGMA journal_mode = WAL; SELECT count(*) FROM desk_note")

    def serve(self, program="uvicorn", entry="router", options="", *, fork=True):
        self.servers.append(Server(self, program, entry, options, fork))
        return self.servers[-1]

    def sql(self, query):
        if self.sites.postgres:
            connection = psycopg.connect(self.url, autocommit=True)
        else:
            connection = sqlite3.connect(
                self.folder / "db.sqlite3", timeout=30, isolation_level=None
            )
        with closing(connection):
            cursor = connection.execute(query)
            return [row[0] for row in cursor] if cursor.description else []

    def notes(self, text):
        return self.sql("SELECT text FROM desk_note").count(text)

    def outcomes(self, mentioning):
        return self.sql(
            "SELECT outcome FROM mcp_tools_toolcall "
            f"WHERE CAST(arguments AS TEXT) LIKE '%{mentioning}%' ORDER BY id"
        )

    def connections(self):
        query = f"SELECT count(*) - 1 FROM pg_stat_activity WHERE datname = '{self.name}'"
        return self.sql(query)[0]

    def gate(self):
        return Gate(self.folder, secrets.token_hex(6))

    def _administer(self, statement):
        with psycopg.connect(self.sites.postgres, autocommit=True) as connection:
            connection.execute(statement)


class Gate:
    def __init__(self, folder, name):
        self.folder, self.name = folder, name

    def reached(self):
        eventually((self.folder / f"{self.name}.reached").exists)

    def open(self):
        (self.folder / f"{self.name}.open").touch()

    def in_time(self, client):
        """A client whose call times out only once its tool is at this gate. It needs FAULTS."""
        return client.but(headers={"Timers-Wait-For": self.name})


class Server:
    def __init__(self, site, program, entry, options, fork):
        self.site, self.port = site, free_port()
        self.url = f"http://127.0.0.1:{self.port}"
        self._log = site.folder / f"{self.port}.log"
        arguments = f"-m {COMMANDS[program]} {options}".format(port=self.port, entry=entry).split()
        with self._log.open("a") as log:
            if fork:
                self.process = site.start(*arguments, stdout=log, stderr=log)
            else:
                self.process = start_python(arguments, env=site.env, stdout=log, stderr=log)
        assert wait_for_port(self.port, self.process), self.log

    @property
    def log(self):
        return self._log.read_text()

    def client(self, user="boss"):
        return OverSocket(token=self.site.sites.tokens.get(user), port=self.port)

    def kill(self):
        if self.process.poll() is None:
            with suppress(ProcessLookupError):
                os.killpg(self.process.pid, signal.SIGKILL)  # With its workers, if it has any.
        self.process.wait()
