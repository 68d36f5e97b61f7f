"""Python processes that start sooner, as forks of one that has imported the libraries.

Forks have the same hash seed, and end without the interpreter's own clean-up. A test that depends
on either, or on what has not been imported yet, needs `subprocess`.
"""

import multiprocessing
import os
import runpy
import sys
import tempfile
from pathlib import Path

_context = multiprocessing.get_context("forkserver")
_context.set_forkserver_preload([__name__, "tests.support.libraries"])


class Fork(_context.Process):
    """Runs `python ARGUMENTS` in a session of its own. Its methods are named as Popen's are."""

    def __init__(self, arguments, *, env, stdout, stderr, cwd="."):
        files = {1: stdout, 2: stderr}
        super().__init__(target=_become, args=(arguments, dict(env), cwd, files), daemon=True)
        self.start()

    def poll(self):
        return self.exitcode

    def wait(self, timeout=None):
        self.join(timeout)
        assert self.exitcode is not None, "It is still running."
        return self.exitcode


def run_python(*arguments, env=os.environ, cwd="."):
    """What it printed. It must succeed."""
    with tempfile.TemporaryDirectory() as folder:
        stdout, stderr = Path(folder, "stdout"), Path(folder, "stderr")
        process = Fork(arguments, env=env, cwd=cwd, stdout=stdout, stderr=stderr)
        try:
            assert process.wait(600) == 0, stdout.read_text()[-6000:] + stderr.read_text()
        finally:
            process.kill()
        return stdout.read_text()


def _become(arguments, env, cwd, files):
    os.setsid()
    os.chdir(cwd)
    os.environ.clear()
    os.environ.update(env)
    for descriptor, path in files.items():
        os.dup2(os.open(path, os.O_WRONLY | os.O_CREAT | os.O_APPEND), descriptor)
    sys.path.insert(0, os.getcwd())
    if arguments[0] == "-m":
        sys.argv = list(arguments[1:])
        runpy.run_module(arguments[1], run_name="__main__", alter_sys=True)
    else:
        sys.argv = list(arguments)
        runpy.run_path(arguments[0], run_name="__main__")
