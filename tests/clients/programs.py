"""How each real client is set up and run: in a home of its own, with a made-up key."""

import json
import os
import re
import shlex
import signal
import subprocess
import threading
from contextlib import contextmanager, suppress
from pathlib import Path

from tests.support.services import require_program

PROGRAMS = Path(__file__).parent / "node_modules/.bin"
SERVER = "notes"
KEY = "made-up"
DEADLINE = 180  # No measure: it only stops a hang.


def require_isolation():
    """These programs call their vendors when they can, so they never start on a network."""
    interfaces = subprocess.run(
        [require_program("ip"), "-json", "link", "show", "up"], capture_output=True, check=True
    )
    names = [interface["ifname"] for interface in json.loads(interfaces.stdout)]
    if names != ["lo"]:
        raise RuntimeError(f"Only loopback may be up, not {names}. Run 'make test-clients'.")


class Program:
    key = ""  # Its name in `manage.py mcp config`.
    prefix = ""  # What it puts before our tools' names.
    command = ()  # One conversation, with nobody present.
    options = ()  # These answer its own "may I use this tool?" in advance.
    wrapping = r"(.*)"  # What it puts around a result.

    def __init__(self, folder, model):
        self.model, self.home, self.log = model, folder / "home", folder / "output"
        self.project = self.home / "project"
        self.project.mkdir(parents=True)
        (folder / "tmp").mkdir()
        self.env = {
            "BROWSER": "true",  # A test opens the printed address in its own browser.
            "HOME": str(self.home),
            "PATH": f"{PROGRAMS}{os.pathsep}{os.environ['PATH']}",
            "TMPDIR": str(folder / "tmp"),
        }
        self.prepare()

    def prepare(self):
        """Point it at the stand-in model, and switch off its updates and telemetry."""
        raise NotImplementedError

    def paste(self, printed):
        """Do with the output of `manage.py mcp config` what a person would."""
        self.run(*shlex.split(printed))

    def converse(self, *calls, options=()):
        """Have the model make these calls. Returns what it was given for each."""
        self.model.expect(self.prefix, calls)
        self.run(*self.command, *self.options, *options)
        return self.results()

    def results(self):
        assert self.model.tools, "The model was given none of our tools."
        assert len(self.model.results) == len(self.model.calls)
        return [re.fullmatch(self.wrapping, text, re.DOTALL)[1] for text in self.model.results]

    def run(self, *command):
        with self.start(*command) as process:
            assert process.wait() == 0

    @contextmanager
    def start(self, *command, **streams):
        require_isolation()
        with self.log.open("w") as log:
            streams = {"stdin": subprocess.DEVNULL, "stdout": log, "stderr": log, **streams}
            process = subprocess.Popen(
                command, env=self.env, cwd=self.project, start_new_session=True, **streams
            )

        def kill():
            with suppress(ProcessLookupError):
                os.killpg(process.pid, signal.SIGKILL)  # It and whatever it left running.

        deadline = threading.Timer(DEADLINE, kill)
        deadline.start()
        with process:
            try:
                yield process
            finally:
                deadline.cancel()
                kill()
                print(self.log.read_text()[-4000:])

    def append(self, path, text):
        file = self.home / path
        file.parent.mkdir(parents=True, exist_ok=True)
        with file.open("a") as stream:
            stream.write(text)


class ClaudeCode(Program):
    key, prefix = "claude-code", f"mcp__{SERVER}__"
    command = ("claude", "-p", "go")
    options = ("--allowedTools", f"mcp__{SERVER}")
    login = ("claude", "mcp", "login", SERVER)

    def prepare(self):
        self.env |= {
            "ANTHROPIC_API_KEY": KEY,
            "ANTHROPIC_BASE_URL": self.model.url,
            "CLAUDE_CODE_DISABLE_NONESSENTIAL_TRAFFIC": "1",
            # On a busy machine, it would otherwise begin before it has listed our tools.
            "CLAUDE_CODE_MCP_STARTUP_WAIT_MS": str(DEADLINE * 1000),
            "ENABLE_TOOL_SEARCH": "false",  # So that the model is given each schema at once.
        }

    def add_url(self, url):
        self.run("claude", "mcp", "add", "--transport", "http", SERVER, url)


class Codex(Program):
    key, prefix = "codex", f"mcp__{SERVER}."
    command = ("codex", "exec", "--skip-git-repo-check", "go")
    options = (
        f'--config=mcp_servers.{SERVER}.default_tools_approval_mode="approve"',
        # On a busy machine, it would otherwise begin before it has listed our tools.
        f"--config=mcp_servers.{SERVER}.required=true",
    )
    wrapping = r"Wall time: .*?\nOutput:\n(.*)"
    login = ("codex", "mcp", "login", SERVER)

    def prepare(self):
        self.env["STAND_IN_KEY"] = KEY
        self.paste(
            f"""
            model = "stand-in"
            model_provider = "stand-in"
            check_for_update_on_startup = false
            analytics.enabled = false

            [model_providers.stand-in]
            name = "Stand-in"
            base_url = "{self.model.url}/v1"
            env_key = "STAND_IN_KEY"
            """
        )

    def paste(self, printed):
        self.append(".codex/config.toml", printed)

    def add_url(self, url):
        self.paste(f'[mcp_servers.{SERVER}]\nurl = "{url}"\n')


class GeminiCLI(Program):
    key, prefix = "gemini-cli", f"mcp_{SERVER}_"
    command = ("gemini", "--model", "gemini-2.5-flash", "--prompt", "go")
    options = ("--yolo",)
    wrapping = r"(?:<untrusted_context>\n)?(.*?)(?:\n</untrusted_context>)?"

    def prepare(self):
        self.env |= {
            "GEMINI_API_KEY": KEY,
            "GEMINI_CLI_TRUST_WORKSPACE": "true",
            "GOOGLE_GEMINI_BASE_URL": self.model.url,
        }
        settings = {
            "general": {"enableAutoUpdate": False, "enableAutoUpdateNotification": False},
            "privacy": {"usageStatisticsEnabled": False},
            "security": {"auth": {"selectedType": "gemini-api-key"}},
        }
        self.append(".gemini/settings.json", json.dumps(settings))


class Opencode(Program):
    key, prefix = "opencode", f"{SERVER}_"
    command = ("opencode", "run", "go")
    login = ("opencode", "mcp", "auth", SERVER)

    def prepare(self):
        provider = {
            "npm": "@ai-sdk/anthropic",
            "options": {"baseURL": f"{self.model.url}/v1", "apiKey": KEY},
            "models": {"stand-in": {}},
        }
        settings = {"model": "local/stand-in", "provider": {"local": provider}, "autoupdate": False}
        self.env |= {
            "OPENCODE_CONFIG_CONTENT": json.dumps(settings),
            "OPENCODE_DISABLE_MODELS_FETCH": "1",
        }

    def paste(self, printed):
        self.append(".config/opencode/opencode.json", printed)

    def add_url(self, url):
        self.run("opencode", "mcp", "add", SERVER, "--url", url)
