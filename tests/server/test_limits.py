"""No caller can make the server work or store without bound."""

import json

import pytest
from hypothesis import given
from hypothesis import strategies as st
from pydantic import BaseModel, SecretStr

from mcp_tools import Context, ToolError
from mcp_tools.calls import audit, limits
from mcp_tools.models import Cancellation, Session, ToolCall
from mcp_tools.protocol.messages import count_values
from mcp_tools.testing import MCPError
from tests.support.http import SESSION, text_of
from tests.transport.test_http import JSON


def test_too_many_values_are_refused_however_they_are_packed(http):
    rows = [{}] * 80_000
    for arguments in ({"a": rows}, json.dumps({"a": rows})):
        params = {"name": "add_numbers", "arguments": arguments}
        status, _, message = http.send("tools/call", params).refusal
        assert status == 413 and "the limit is 50,000 (MAX_VALUES)" in message
    assert http.text("draw_picture", caption='[{,\\"' * 60_000).startswith("[{,")


@given(value=JSON | st.lists(st.text('",[]{}\\ ')), indent=st.sampled_from([None, 1]))
def test_values_are_counted_exactly(value, indent):
    def count(value):
        items = value.values() if isinstance(value, dict) else value
        return 1 + sum(map(count, items)) if isinstance(value, dict | list) else 1

    assert count_values(json.dumps(value, indent=indent).encode()) == count(value)


def test_a_large_body_is_not_parsed_for_a_stranger(http, monkeypatch):
    monkeypatch.setattr("mcp_tools.http.responder.parse", lambda *_: pytest.fail("It was parsed."))
    for token in (None, "mcp_wrong"):
        assert http.but(token=token).start("add_numbers", a=[1] * 10_000).status == 401


class Leaf(BaseModel):
    pin: SecretStr


class And(BaseModel):
    args: list["And | Or | Leaf"]


class Or(BaseModel):
    args: list["And | Or | Leaf"]


def test_a_deep_recursive_union_is_redacted(registry, mcp):
    @registry.tool(permission="desk.view_note")
    def find(where: And | Or | Leaf): ...

    for depth in (8, 35):  # The second would never end, were the work to double at each level.
        where = {"pin": "9182"}
        for _ in range(depth):
            where = {"args": [where]}
        with pytest.raises(MCPError, match="Unknown tool"):
            mcp.call_tool("find", where=where)
    shallow, deep = (json.dumps(row.arguments) for row in ToolCall.objects.order_by("pk"))
    assert '"pin": "********"' in shallow and "9182" not in deep


@pytest.mark.parametrize("tool", ["missing", "delete_notes", "add_numbers"])
def test_refusals_are_stored_at_a_bounded_rate(http, configure, monkeypatch, caplog, tool):
    configure(THROTTLE="1/day")
    http.call("add_numbers", a=1)
    monkeypatch.setattr(audit, "REFUSALS_PER_MINUTE", 3)
    monkeypatch.setattr(limits, "_minute", lambda: 0)
    with caplog.at_level("INFO", "mcp_tools.calls"):
        for _ in range(6):
            http.start(tool, a=1)
    details = list(ToolCall.objects.exclude(outcome="ok").order_by("pk").values_list("detail"))
    assert ["only logged" in detail for (detail,) in details] == [False, False, True]
    assert sum(record.name == "mcp_tools.calls" for record in caplog.records) == 6


def test_sessions_and_cancellations_are_stored_at_a_bounded_rate(http, configure):
    configure(THROTTLE="2/hour")
    client, _ = http.on(SESSION), http.on(SESSION)
    refused = http.initialize(SESSION)
    assert refused.status == 429 and int(refused.headers["Retry-After"]) > 3000
    assert [client.cancel(id).status for id in range(3)] == [202, 202, 429]
    assert Session.objects.count() == Cancellation.objects.count() == 2
    assert client.text("add_numbers", a=1) == "2"


def test_a_users_sessions_are_capped_and_the_longest_unused_makes_way(http, configure):
    configure(MAX_SESSIONS_PER_USER=2, ALLOW_ANONYMOUS=True)
    clients = [http.but(token=None).on(SESSION), *(http.on(SESSION) for _ in range(3))]
    assert [client.send("ping").status for client in clients] == [200, 404, 200, 200]


class Pin(BaseModel):
    pin: int


@pytest.mark.parametrize("asks_first", [False, True])
def test_each_replay_of_a_state_counts_as_a_call(http, declare, asks_first):
    guesses = []

    @declare(throttle="3/hour")
    def open_safe(ctx: Context):
        if asks_first:
            ctx.ask("Ready?")
        guesses.append(ctx.ask("PIN?", Pin).data.pin)
        raise ToolError("Wrong PIN.")

    def answer(asked, **content):
        replies = {key: {"action": "accept", "content": content} for key in asked["inputRequests"]}
        retry = {"requestState": asked["requestState"], "inputResponses": replies}
        return http.result("tools/call", {"name": "open_safe", **retry})

    first = http.call("open_safe")
    for pin in range(10):
        asked = answer(first) if asks_first else first
        last = answer(asked, pin=pin) if "requestState" in asked else asked
    assert guesses == ([0, 1] if asks_first else [0, 1, 2]) and "rate limit" in text_of(last)
