"""Throwaway PostgreSQL, MariaDB and Redis servers on free loopback ports.

`python -m tests.support.services COMMAND...` runs a command with DATABASE_URL and REDIS_URL set,
starting a server for each of the two that is not set already.
"""

import os
import shutil
import socket
import subprocess
import sys
import tempfile
import time
from contextlib import ExitStack
from pathlib import Path
from urllib.parse import urlsplit


def free_port() -> int:
    """It is left in TIME_WAIT, so for a minute the system gives it to nobody else.

    A server can bind it all the same, as servers set SO_REUSEADDR.
    """
    with (
        socket.create_server(("127.0.0.1", 0)) as probe,
        socket.create_connection(probe.getsockname()) as client,
    ):
        probe.accept()[0].close()  # The end that closes first is the one that waits.
        client.recv(1)
        return int(probe.getsockname()[1])


def wait_for_port(port: int, process: subprocess.Popen[bytes], timeout: float = 60) -> bool:
    deadline = time.monotonic() + timeout
    while process.poll() is None and time.monotonic() < deadline:
        try:
            socket.create_connection(("127.0.0.1", port)).close()
            return True
        except OSError:
            time.sleep(0.03)
    return False


def find_program(name: str) -> str | None:
    # Debian keeps PostgreSQL's server programs, and nginx, off an ordinary user's PATH.
    versions = sorted(Path("/usr/lib/postgresql").glob("*/bin"), reverse=True)
    folders = [*map(str, versions), os.environ["PATH"], "/usr/sbin"]
    return shutil.which(name, path=os.pathsep.join(folders))


def require_program(name: str) -> str:
    return find_program(name) or sys.exit(f"{name} is not installed.")


class Postgres:
    def __init__(self, *, fsync: bool = True, autovacuum: bool = True) -> None:
        self._settings = f"-c fsync={fsync} -c autovacuum={autovacuum}"

    def __enter__(self) -> "Postgres":
        self.folder, self.port = Path(tempfile.mkdtemp(prefix="mcp-postgres-")), free_port()
        self.url = f"postgres://postgres@127.0.0.1:{self.port}/postgres"
        self._user = "postgres" if os.geteuid() == 0 else None  # It refuses to run as root.
        if self._user:
            shutil.chown(self.folder, self._user)
        self._run("initdb", "--auth=trust", "--username=postgres", "--encoding=UTF8", "--no-sync")
        self.start()
        return self

    def __exit__(self, *error: object) -> None:
        if (self.folder / "postmaster.pid").exists():
            self.stop()
        shutil.rmtree(self.folder)

    def start(self) -> None:
        options = f"-h 127.0.0.1 -p {self.port} -k {self.folder} -c max_connections=300"
        options += f" {self._settings}"
        self._run("pg_ctl", "start", "--wait", "--log=log", f"--options={options}")

    def stop(self) -> None:
        self._run("pg_ctl", "stop", "--wait", "--mode=fast")

    def _run(self, program: str, *arguments: str) -> None:
        command = [require_program(program), f"--pgdata={self.folder}", *arguments]
        subprocess.run(
            command, user=self._user, cwd=self.folder, check=True, stdout=subprocess.DEVNULL
        )


class MariaDB:
    def __enter__(self) -> "MariaDB":
        self._folder, self.port = Path(tempfile.mkdtemp(prefix="mcp-mariadb-")), free_port()
        self.url = f"mysql://root@127.0.0.1:{self.port}/mysql"
        options = ["--no-defaults", f"--datadir={self._folder}", "--innodb-log-file-size=16M"]
        if os.geteuid() == 0:
            options.append("--user=root")
        install = [require_program("mariadb-install-db"), *options, "--skip-test-db"]
        install.append("--auth-root-authentication-method=normal")
        subprocess.run(install, check=True, capture_output=True)
        options += ["--bind-address=127.0.0.1", f"--port={self.port}", "--log-error=log"]
        options += [f"--socket={self._folder}/socket", "--character-set-server=utf8mb4"]
        options += ["--innodb-flush-log-at-trx-commit=0", "--innodb-file-per-table=0"]
        self._process = subprocess.Popen([require_program("mariadbd"), *options])
        if not wait_for_port(self.port, self._process):
            self.__exit__()
            raise RuntimeError("MariaDB did not start.")
        return self

    def __exit__(self, *error: object) -> None:
        self._process.kill()
        self._process.wait()
        shutil.rmtree(self._folder)


class PgBouncer:
    """In transaction mode, handing each transaction to the next of its server connections."""

    def __init__(self, postgres_url: str) -> None:
        self._target, self.port = urlsplit(postgres_url), free_port()

    def __enter__(self) -> "PgBouncer":
        self._folder, target = Path(tempfile.mkdtemp(prefix="mcp-pgbouncer-")), self._target
        self._folder.chmod(0o755)
        password = f"password={target.password}" if target.password else ""
        (self._folder / "pgbouncer.ini").write_text(
            f"[databases]\n* = host={target.hostname} port={target.port or 5432} "
            f"user={target.username} {password}\n"
            f"[pgbouncer]\nlisten_addr = 127.0.0.1\nlisten_port = {self.port}\n"
            "unix_socket_dir =\nauth_type = any\npool_mode = transaction\n"
            "server_round_robin = 1\nserver_reset_query_always = 1\n"
        )
        self._process = subprocess.Popen(
            [require_program("pgbouncer"), "--quiet", self._folder / "pgbouncer.ini"],
            user="postgres" if os.geteuid() == 0 else None,
        )
        if not wait_for_port(self.port, self._process):
            raise RuntimeError("PgBouncer did not start.")
        return self

    def __exit__(self, *error: object) -> None:
        self._process.kill()
        self._process.wait()
        shutil.rmtree(self._folder)


class Redis:
    def __enter__(self) -> "Redis":
        self.port = free_port()
        self.url = f"redis://127.0.0.1:{self.port}/0"
        self.start()
        return self

    def __exit__(self, *error: object) -> None:
        self.stop()

    def start(self) -> None:
        options = ["--bind", "127.0.0.1", "--port", str(self.port), "--save", ""]
        command = [require_program("redis-server"), *options]
        self._process = subprocess.Popen(command, stdout=subprocess.DEVNULL)
        if not wait_for_port(self.port, self._process):
            raise RuntimeError("Redis did not start.")

    def stop(self) -> None:
        self._process.terminate()
        self._process.wait()


if __name__ == "__main__":
    with ExitStack() as stack:
        if not os.environ.get("DATABASE_URL"):
            # A vacuum comes at any moment, and changes plans and the order of rows.
            postgres = Postgres(fsync=False, autovacuum=False)
            os.environ["DATABASE_URL"] = stack.enter_context(postgres).url
        if not os.environ.get("REDIS_URL"):
            os.environ["REDIS_URL"] = stack.enter_context(Redis()).url
        sys.exit(subprocess.run(sys.argv[1:]).returncode)
