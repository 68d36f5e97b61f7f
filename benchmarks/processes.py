"""Start one server process on loopback, and read what it uses from /proc."""

import signal
import subprocess
import tempfile
import time
from collections.abc import Iterator, Mapping, Sequence
from contextlib import contextmanager
from dataclasses import dataclass
from pathlib import Path
from typing import IO

from benchmarks import ROOT
from tests.support.services import free_port, wait_for_port

PORT = "{port}"  # In a command, stands for the port that the server is given.


def uvicorn(application: str) -> list[str]:
    options = ["--host", "127.0.0.1", "--port", PORT, "--log-level", "warning", "--no-access-log"]
    return ["-m", "uvicorn", *options, application]


@dataclass(frozen=True)
class Server:
    pid: int
    port: int
    log_file: IO[bytes]

    def cpu_seconds(self) -> float:
        """User and system time, over all threads."""
        return time.clock_gettime(~self.pid << 3 | 2)  # As clock_getcpuclockid() makes the ID.

    def rss_kb(self) -> int:
        return self._status("VmRSS")

    def peak_kb(self) -> int:
        return self._status("VmHWM")

    def reset_peak_kb(self) -> int:
        Path(f"/proc/{self.pid}/clear_refs").write_text("5")
        return self.peak_kb()

    def threads(self) -> int:
        return self._status("Threads")

    def log(self) -> str:
        return Path(self.log_file.name).read_text(errors="replace")

    def _status(self, name: str) -> int:
        status = Path(f"/proc/{self.pid}/status").read_text()
        return int(status.partition(f"\n{name}:")[2].split()[0])


@contextmanager
def serve(
    python: str,
    command: Sequence[str],
    env: Mapping[str, str],
    profile: Path | None = None,
) -> Iterator[Server]:
    port = free_port()
    profiler = ["-m", "cProfile", "-o", str(profile)] if profile else []
    arguments = [python, *profiler, *(part.replace(PORT, str(port)) for part in command)]
    with tempfile.NamedTemporaryFile(prefix="mcp-benchmark-") as log:
        process = subprocess.Popen(arguments, env=env, cwd=ROOT, stdout=log, stderr=log)
        server = Server(process.pid, port, log)
        try:
            if not wait_for_port(port, process, timeout=120):
                raise RuntimeError(f"The server did not start: {' '.join(arguments)}")
            yield server
        except Exception as error:
            if output := server.log():
                error.add_note(f"The log of {command[-1]} ends:\n{output[-3000:]}")
            raise
        finally:
            # uvicorn ends by raising the signal again, and cProfile outlives only SIGINT.
            process.send_signal(signal.SIGINT if profile else signal.SIGTERM)
            try:
                process.wait(timeout=15)
            except subprocess.TimeoutExpired:
                process.kill()
                process.wait()
