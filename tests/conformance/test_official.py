"""The official conformance suite and TypeScript client, against the fixture server."""

import json
import os
import re
import subprocess
import sys
from pathlib import Path

import pytest

from tests.support.http import MIDDLE, OLDEST, REVISIONS, SESSION, STATELESS, text_of
from tests.support.services import free_port, wait_for_port

pytestmark = pytest.mark.node

HERE = Path(__file__).parent
SUITE = HERE / "node_modules/@modelcontextprotocol/conformance"
ALSO = {
    SESSION: ["json-schema-2020-12", "server-session-lifecycle"],
    STATELESS: [
        "json-schema-2020-12",
        "http-header-validation",
        "http-custom-header-server-validation",
        "tasks-capability-negotiation",
        "tasks-dispatch-and-envelope",
        "tasks-lifecycle",
        "tasks-mrtr-composition",
        "tasks-mrtr-input",
        "tasks-request-headers",
        "tasks-request-state-removal",
        "tasks-required-task-error",
        "tasks-wire-fields",
    ],
}


def node(*command):
    path = f"{HERE / 'node_modules/.bin'}{os.pathsep}{os.environ['PATH']}"
    done = subprocess.run(
        command, env={**os.environ, "PATH": path}, capture_output=True, text=True, timeout=600
    )
    assert done.returncode == 0, done.stdout[-4000:] + done.stderr[-4000:]
    return done.stdout


@pytest.fixture(scope="module")
def url():
    port = free_port()
    with subprocess.Popen([sys.executable, "-m", "tests.conformance.serve", str(port)]) as server:
        assert wait_for_port(port, server)
        yield f"http://127.0.0.1:{port}/mcp"
        server.terminate()


@pytest.mark.parametrize("revision, count", [(SESSION, 30), (STATELESS, 37)])
def test_every_required_scenario_passes_with_no_warning(url, revision, count, tmp_path):
    listed = (SUITE / f"requirements/{revision}.yaml").read_text()
    required = re.findall(r"- (\S+)", re.search(r"^server:\n((?: .*\n)+)", listed, re.M)[1])
    node("conformance", "server", "--url", url, "--requirements", revision, "-o", tmp_path)
    for scenario in required + ALSO[revision]:
        (report,) = tmp_path.glob(f"server-{scenario}-[0-9][0-9][0-9][0-9]-*/checks.json")
        checks = json.loads(report.read_text())
        assert [check for check in checks if check["status"] in ("FAILURE", "WARNING")] == []
        assert any(check["status"] == "SUCCESS" for check in checks), scenario
    assert len(required) == count
    print(f"{revision}: {len(required)} required scenarios pass, and {', '.join(ALSO[revision])}")


@pytest.mark.parametrize("subject", ["directory", "enumeration", "manifest"])
def test_each_scenario_for_skills_passes_with_no_warning(url, subject, tmp_path):
    scenario = f"sep-2640-skills-{subject}"
    node("conformance", "server", "--url", url, "--scenario", scenario, "-o", tmp_path)
    (report,) = tmp_path.glob("*/checks.json")
    checks = json.loads(report.read_text())
    assert [check for check in checks if check["status"] in ("FAILURE", "WARNING")] == []
    assert any(check["status"] == "SUCCESS" for check in checks)


@pytest.mark.parametrize("revision", REVISIONS)
def test_the_typescript_client_works_on_every_revision(url, revision):
    seen = json.loads(node("node", HERE / "drive.js", url, revision))
    assert seen["revision"] == revision
    assert seen["tools"] == sorted(seen["tools"]) and "test_simple_text" in seen["tools"]
    assert json.loads(text_of(seen["structured"]))["amount"] == "2E-8"
    assert ("structuredContent" in seen["structured"]) == (revision != OLDEST)
    assert seen["link"]["content"][0]["type"] == ("text" if revision == OLDEST else "resource_link")
    assert text_of(seen["header"]) == "Évora"
    assert seen["failure"]["isError"]
    if revision >= MIDDLE:
        assert text_of(seen["asked"]) == "Hello, Typed!"
    else:
        assert seen["asked"]["isError"]
    assert text_of(seen["sampled"]) == "LLM response: Sampled"
    assert seen["progress"] == [0, 50, 100]
    assert json.loads(seen["resource"]["contents"][0]["text"])["id"] == "7"
    assert seen["prompt"]["messages"][0]["role"] == "user"
    assert seen["notified"]
