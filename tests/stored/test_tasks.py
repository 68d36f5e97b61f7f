import pytest

from mcp_tools import Context
from mcp_tools.models import AccessToken
from mcp_tools.stored import worker
from mcp_tools.testing import MCPClient
from tests.stored.conftest import TASKS, notes, write
from tests.support.http import SESSION, text_of


@pytest.fixture
def client(http):
    return http.but(capabilities=TASKS)


def get(client, task):
    return client.result("tasks/get", {"taskId": task["taskId"]})


def test_a_client_with_the_extension_gets_a_task(declare, client, boss):
    declare(write, approval=True)
    task = client.call("write", text="a")
    assert (task["resultType"], task["status"]) == ("task", "working")
    assert "approve" in task["statusMessage"] and task["ttlMs"] > 3 * 86_400_000
    MCPClient(boss).approve(task["taskId"])
    worker.run(task["taskId"])
    assert text_of(get(client, task)["result"]) == '{"by":"clerk@example.com"}'


def test_a_rejection_is_an_error_result_and_a_crash_is_a_failure(declare, client, boss):
    declare(write, approval=True)
    declare(lambda: 1 / 0, name="crash", background=True)
    rejected, crashed = client.call("write", text="a"), client.call("crash")
    MCPClient(boss).reject(rejected["taskId"], "Too dear.")
    worker.run(crashed["taskId"])
    rejected, crashed = get(client, rejected), get(client, crashed)
    assert rejected["status"] == "completed" and "Too dear." in text_of(rejected["result"])
    assert crashed["status"] == "failed" and crashed["error"]["code"] == -32603


def test_no_key_of_a_question_is_used_twice(declare, client):
    @declare(background=True)
    def count(ctx: Context) -> int:
        schema = {"properties": {"n": {"type": "integer"}}, "required": ["n"]}
        return ctx.ask("How many?", schema, key="n").data["n"]

    task, keys = client.call("count"), []
    for n in ("many", 3):
        worker.run(task["taskId"])
        (key,) = get(client, task)["inputRequests"]
        replies = {each: {"action": "accept", "content": {"n": 7}} for each in keys}
        replies[key] = {"action": "accept", "content": {"n": n}}
        client.result("tasks/update", {"taskId": task["taskId"], "inputResponses": replies})
        keys.append(key)
    worker.run(task["taskId"])
    assert len(set(keys)) == 2 and text_of(get(client, task)["result"]) == "3"


def test_the_methods_need_the_extension_the_owner_and_the_header(declare, client, http, boss):
    declare(write, background=True)
    params = {"taskId": client.call("write", text="a")["taskId"], "inputResponses": {}}
    stranger = client.but(token=AccessToken.objects.issue(boss)[1])
    for method in ("tasks/get", "tasks/update", "tasks/cancel"):
        assert http.send(method, params).refusal[1] == -32021
        assert stranger.send(method, params).refusal[1] == -32602
        assert client.send(method, params, {"Mcp-Name": "other"}).refusal[1] == -32020
        assert client.on(SESSION).send(method, params).refusal[1] == -32601
    client.result("tasks/cancel", params)
    worker.run(params["taskId"])
    assert get(client, params)["status"] == "cancelled" and notes() == []


def test_a_tool_that_requires_a_task_refuses_other_clients(declare, client, http):
    declare(write, background="required")
    assert http.start("write", text="a").refusal[:2] == (400, -32021)
    assert "extension" in client.on(SESSION).start("write", text="a").refusal[2]
    assert client.call("write", text="a")["resultType"] == "task"
