"""The tutorial, followed to the letter in an empty folder: its files, commands and their output."""

import html
import http.cookiejar
import os
import re
import shlex
import subprocess
import sys
import time
import urllib.parse
import urllib.request
from contextlib import ExitStack
from pathlib import Path

import pytest

from tests.support.docs import blocks_in
from tests.support.services import free_port, wait_for_port
from tests.support.sites import ROOT

pytestmark = pytest.mark.install

PASSWORD = "a-made-up-password"


class Reader:
    """Someone with a terminal, an editor and a browser."""

    def __init__(self, folder, stack):
        self.folder, self.stack, self.port = folder, stack, free_port()
        self.env = {
            **os.environ,
            "DJANGO_SUPERUSER_PASSWORD": PASSWORD,
            "PATH": f"{Path(sys.executable).parent}{os.pathsep}{os.environ['PATH']}",
        }
        for name in ("DJANGO_SETTINGS_MODULE", "PYTHONPATH"):
            self.env.pop(name, None)
        cookies = urllib.request.HTTPCookieProcessor(http.cookiejar.CookieJar())
        self.browser = urllib.request.build_opener(cookies)

    def write(self, block):
        name, _, code = block.replace(":8000", f":{self.port}").partition("\n")
        with (self.folder / name.removeprefix("# ")).open("a") as file:
            file.write(f"\n\n{code}")

    def type(self, block):
        block = block.replace("path/to/clone", shlex.quote(str(ROOT)))
        block = block.replace("createsuperuser", "createsuperuser --noinput")
        for command, shown in re.findall(r"^\$ (.*)\n((?:(?!\$).*\n)*)", block, re.M):
            if command.endswith("runserver"):
                self.serve(f"exec {command} --noreload {self.port}")
            elif command.startswith(("source ", "export ")):
                variables = self.run(f"{command} && env -0").strip("\0").split("\0")
                self.env = dict(each.split("=", 1) for each in variables)
            else:
                printed = self.run(command)
                # In the output that the tutorial shows, an ellipsis stands for any text.
                pattern = ".*".join(map(re.escape, shown.split("…")))
                assert not shown or re.fullmatch(pattern, printed, re.S), (command, printed)

    def run(self, command):
        shell = ["bash", "-c", command]
        return subprocess.check_output(shell, cwd=self.folder, env=self.env, text=True)

    def serve(self, command):
        server = subprocess.Popen(["bash", "-c", command], cwd=self.folder, env=self.env)
        self.stack.enter_context(server)
        self.stack.callback(server.terminate)
        assert wait_for_port(self.port, server)

    def open(self, path, **form):
        """Posts the form, if there is one, with the CSRF token of the page that is open."""
        if form:
            form["csrfmiddlewaretoken"] = re.search(r'token" value="(\w+)"', self.page)[1]
        body = urllib.parse.urlencode(form).encode() or None
        with self.browser.open(f"http://127.0.0.1:{self.port}{path}", body) as response:
            self.page = response.read().decode()

    def follow(self, text):
        self.open(html.unescape(re.search(rf'<a href="([^"]+)"[^>]*>{text}</a>', self.page)[1]))

    def press_switch(self, tool):
        self.open("/admin/")
        self.open("/admin/login/?next=/admin/", username="admin", password=PASSWORD)
        self.follow("Tools")
        pattern = rf'aria-label="[^"]*{tool}[^"]*" name="switch" value="(\w+)" formaction="([^"]+)"'
        value, action = re.search(pattern, self.page).groups()
        self.open(html.unescape(action), switch=value)
        time.sleep(1)  # The longest that a server keeps staff's settings.


def test_the_tutorial_works_as_it_is_written(tmp_path):
    with ExitStack() as stack:
        reader = Reader(tmp_path, stack)
        for language, block in blocks_in("docs/tutorial.md"):
            if block.endswith("Tools: find_books\n"):
                reader.press_switch("lend_book")
            {"python": reader.write, "console": reader.type}[language](block)

    reader.run("python manage.py check --fail-level WARNING")
    listed = reader.run("python manage.py mcp list")
    assert re.findall(r"^(\w+)_library_book +off", listed, re.M)[:3] == ["add", "change", "delete"]
    assert "Ran 1 test" in reader.run("python manage.py test 2>&1")
