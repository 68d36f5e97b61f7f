import pytest
from opentelemetry import trace
from opentelemetry.sdk.trace import TracerProvider
from opentelemetry.sdk.trace.export import SimpleSpanProcessor
from opentelemetry.sdk.trace.export.in_memory_span_exporter import InMemorySpanExporter

from mcp_tools import ToolError, registry
from mcp_tools.models import StoredCall
from mcp_tools.stored import worker
from tests.support.http import SESSION, Routed

TRACE, PARENT = "4bf92f3577b34da6a3ce929d0e0e4736", "00f067aa0ba902b7"


@pytest.fixture(scope="session")
def exporter():
    provider, exporter = TracerProvider(), InMemorySpanExporter()
    provider.add_span_processor(SimpleSpanProcessor(exporter))
    trace.set_tracer_provider(provider)
    return exporter


@pytest.fixture
def spans(exporter, configure):
    configure(TRACING=True)
    exporter.clear()
    return exporter.get_finished_spans


@pytest.mark.django_db(transaction=True)
@pytest.mark.parametrize("way", ["view", "router"])
def test_a_call_continues_the_clients_trace_and_the_tools_spans_join_it(http, declare, spans, way):
    tracer = trace.get_tracer(__name__)

    @declare
    def pay(card: str):
        tracer.start_span("charge").end()

    client = (http if way == "view" else Routed(token=http.token)).on(SESSION)
    meta = {"traceparent": f"00-{TRACE}-{PARENT}-01"}
    with tracer.start_as_current_span("POST") as ambient:
        client.send(
            "tools/call", {"name": "pay", "arguments": {"card": "hunter2"}, "_meta": meta}, id=7
        )
    handshake, charge, call, _ = spans()
    assert (handshake.name, call.name, call.kind.name) == ("initialize", "tools/call pay", "SERVER")
    assert (call.context.trace_id, call.parent.span_id) == (int(TRACE, 16), int(PARENT, 16))
    assert charge.parent == call.context
    if way == "view":  # The test's stand-in for a server starts the router in an empty context.
        assert [link.context for link in call.links] == [ambient.get_span_context()]
    attributes = dict(call.attributes)
    assert attributes.pop("mcp.session.id") not in client.session
    assert attributes == {
        "mcp.method.name": "tools/call",
        "mcp.protocol.version": SESSION,
        "jsonrpc.request.id": "7",
        "gen_ai.operation.name": "execute_tool",
        "gen_ai.tool.name": "pay",
        "network.transport": "tcp",
        "network.protocol.name": "http",
    }


@pytest.mark.parametrize(
    "method, params, name, error",
    [
        (
            "tools/call",
            {"name": "add_numbers", "arguments": {"hunter2": 1}},
            "tools/call add_numbers",
            "tool_error",
        ),
        ("tools/call", {"name": "hunter2"}, "tools/call", None),
        ("hunter2", {}, "_OTHER", None),
        ("resources/read", {"uri": "notes://hunter2"}, "resources/read", None),
        ("resources/read", {"uri": "secrets://hunter2"}, "resources/read", None),
        ("tools/list", {"_meta": {"traceparent": "hunter2", "tracestate": 5}}, "tools/list", None),
    ],
)
def test_failures_are_marked_and_no_value_is_recorded(http, spans, method, params, name, error):
    http.on(SESSION).send(method, params)
    _, span = spans()
    assert (span.name, span.attributes.get("error.type")) == (name, error)
    assert span.status.is_ok == (error is None) and "hunter2" not in span.to_json()


def test_a_callers_mistake_has_its_code_and_only_our_failure_is_an_error(http, monkeypatch, spans):
    def broken() -> str:
        raise RuntimeError

    monkeypatch.setattr(registry, "resources", dict(registry.resources))
    registry.resource("shop://broken", broken)
    http.send("tools/call", {"name": "missing"})
    http.send("resources/read", {"uri": "shop://broken"})
    seen = [(each.attributes["rpc.response.status_code"], each.status.is_ok) for each in spans()]
    assert seen == [("-32602", True), ("-32603", False)]


def test_it_is_off_by_default(http, spans, configure):
    configure(TRACING=False)
    assert http.tools() and not spans()


def test_a_searched_tools_span_has_its_own_name(http, configure, spans):
    configure(LISTING="search")
    http.call("search_tools", query="add")
    http.call("call_write_tool", name="add_numbers", arguments={"a": 1, "b": 2})
    assert [span.name for span in spans()] == ["tools/call search_tools", "tools/call add_numbers"]


def test_a_background_run_joins_the_trace_of_its_request(http, declare, spans):
    @declare(background=True)
    def refund():
        raise ToolError("No.")

    meta = {"traceparent": f"00-{TRACE}-{PARENT}-01"}
    http.on(SESSION).send("tools/call", {"name": "refund", "_meta": meta})
    worker.run(StoredCall.objects.get().pk)
    _, request, run = spans()
    assert (run.name, run.parent.span_id) == ("execute_tool refund", request.context.span_id)
    assert (run.context.trace_id, run.status.is_ok) == (int(TRACE, 16), False)
