"""Python processes that start sooner, as forks of a parent that has done their imports already.

A fork has its own session, streams and environment, and exits as any interpreter does. It has its
parent's hash seed, and its output is unbuffered. A test that depends on either, or on what has not
been imported yet, needs `subprocess`.
"""

import atexit
import functools
import gc
import json
import os
import runpy
import select
import signal
import socket
import subprocess
import sys
import tempfile
import threading
from contextlib import ExitStack, suppress
from pathlib import Path

ROOT = Path(__file__).resolve().parents[2]


class Parent:
    """Runs a module that makes its imports and then calls `wait_to_be_forked`."""

    def __init__(self, start, module, **options):
        self._requests, theirs = socket.socketpair()
        with theirs:
            self._process = start(["-m", module], stdin=theirs, cwd=ROOT, **options)

    def close(self):
        self._requests.close()
        self._process.wait()

    def fork(self, arguments, *, env, cwd=".", stdin=None, stdout=None, stderr=None, text=False):
        """As `Popen([python, *arguments], ...)`."""
        with ExitStack() as stack:
            streams, pipes = [], [None, None, None]
            for number, stream in enumerate([stdin, stdout, stderr]):
                if stream == subprocess.PIPE:
                    pipes[number], stream = _pipe(is_input=number == 0, text=text)
                    stack.enter_context(stream)
                streams.append(stream.fileno() if stream else number)
            line, theirs = socket.socketpair()
            with theirs:
                socket.send_fds(self._requests, [b"."], [theirs.fileno(), *streams])
        line.sendall(json.dumps([arguments, dict(env), os.path.abspath(cwd)]).encode() + b"\n")
        return Fork(arguments, line, *pipes)

    def run(self, *arguments, **options):
        """What it printed. It must succeed."""
        done = self.complete(arguments, **options)
        assert done.returncode == 0, done.stdout[-6000:] + done.stderr
        return done.stdout

    def complete(self, arguments, *, env=os.environ, cwd="."):
        """As `subprocess.run`, with the output captured as text."""
        with tempfile.TemporaryFile("w+") as stdout, tempfile.TemporaryFile("w+") as stderr:
            process = self.fork(arguments, env=env, cwd=cwd, stdout=stdout, stderr=stderr)
            try:
                status = process.wait(600)
            finally:
                process.kill()
            stdout.seek(0)
            stderr.seek(0)
            return subprocess.CompletedProcess(arguments, status, stdout.read(), stderr.read())


class Fork:
    """Its attributes are named as Popen's are."""

    def __init__(self, arguments, line, stdin, stdout, stderr):
        self.args, self.returncode = arguments, None
        self.stdin, self.stdout, self.stderr = stdin, stdout, stderr
        with line:
            self._reports = line.makefile("rb", buffering=0)
        self.pid = int(self._reports.readline())

    def __enter__(self):
        return self

    def __exit__(self, *error):
        for pipe in filter(None, [self.stdout, self.stderr, self.stdin]):
            pipe.close()
        self.wait()

    def poll(self):
        with suppress(subprocess.TimeoutExpired):
            self.wait(0)
        return self.returncode

    def wait(self, timeout=None):
        if self.returncode is None:
            if not select.select([self._reports], [], [], timeout)[0]:
                raise subprocess.TimeoutExpired(self.args, timeout)
            with self._reports:
                self.returncode = int(self._reports.readline())
        return self.returncode

    def send_signal(self, number):
        if self.poll() is None:
            with suppress(ProcessLookupError):
                os.kill(self.pid, number)

    def terminate(self):
        self.send_signal(signal.SIGTERM)

    def kill(self):
        self.send_signal(signal.SIGKILL)


def start_python(arguments, **options):
    """A new interpreter, not a fork."""
    return subprocess.Popen([sys.executable, "-u", *arguments], start_new_session=True, **options)


@functools.cache
def libraries():
    """The parent for a process with any settings. It has not read Django's."""
    parent = Parent(start_python, "tests.support.libraries")
    atexit.register(parent.close)
    return parent


def run_python(*arguments, **options):
    return libraries().run(*arguments, **options)


def wait_to_be_forked():
    """Returns only in each fork, and gives the arguments to pass to `execute`."""
    assert threading.active_count() == 1, "A fork would lack the other threads."
    gc.freeze()  # Or each fork's collector would visit all that is imported, and so copy it.
    signal.signal(signal.SIGCHLD, signal.SIG_IGN)
    with socket.socket(fileno=os.dup(0)) as requests:
        while descriptors := socket.recv_fds(requests, 1, 4)[1]:
            if os.fork() == 0:
                break
            for descriptor in descriptors:
                os.close(descriptor)
        else:
            os._exit(0)
    return _fork_and_report(*descriptors)


def _fork_and_report(line, *streams):
    """Only a process's own parent learns its exit status, so one stays behind to pass it on."""
    signal.signal(signal.SIGCHLD, signal.SIG_DFL)
    with open(line, "rb", closefd=False) as request:
        arguments, env, cwd = json.loads(request.readline())
    if pid := os.fork():
        for stream in (0, *streams):
            os.close(stream)
        status = os.waitstatus_to_exitcode(os.waitpid(pid, 0)[1])
        with suppress(BrokenPipeError):
            os.write(line, b"%d\n" % status)
        os._exit(0)
    os.setsid()
    os.write(line, b"%d\n" % os.getpid())
    os.close(line)
    for number, stream in enumerate(streams):
        os.dup2(stream, number)
        os.close(stream)
    os.chdir(cwd)
    os.environ.clear()
    os.environ.update(env)
    return arguments


def execute(arguments):
    """As `python ARGUMENTS` would."""
    sys.path.insert(0, os.getcwd())
    match arguments:
        case ["-m", module, *rest]:
            sys.argv = [module, *rest]
            runpy.run_module(module, run_name="__main__", alter_sys=True)
        case ["-c", code, *rest]:
            sys.argv = ["-c", *rest]
            exec(code, {"__name__": "__main__"})
        case _:
            sys.argv = arguments
            runpy.run_path(arguments[0], run_name="__main__")


def _pipe(*, is_input, text):
    """Our end, and the fork's."""
    mode = "t" if text else "b"
    read, write = os.pipe()
    ends = os.fdopen(read, f"r{mode}"), os.fdopen(write, f"w{mode}")
    return ends[::-1] if is_input else ends
