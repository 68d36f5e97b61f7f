"""TRACING: a span for each message, by OpenTelemetry's conventions for MCP.

No argument's value is recorded. So a resource is named by its template, and an error by its code.
"""

from collections.abc import Iterator
from contextlib import contextmanager

from opentelemetry import context, propagate, trace

from mcp_tools.calls.state import Stop
from mcp_tools.protocol import JSON
from mcp_tools.protocol.errors import MCPError
from mcp_tools.protocol.revisions import REVISIONS
from mcp_tools.server.exchange import Exchange
from mcp_tools.text import storable

_METHODS = {method for revision in REVISIONS.values() for method in revision.methods} | {
    f"notifications/{name}"
    for name in ("cancelled", "initialized", "progress", "roots/list_changed")
}

# The conventions count these as the caller's mistakes, and not as the server's errors.
_MISTAKES = {-32700, -32600, -32601, -32602, -32002}

_tracer = trace.get_tracer("mcp_tools")


@contextmanager
def span_of(exchange: Exchange) -> Iterator[None]:
    message = exchange.message
    method = message.method if message.method in _METHODS else "_OTHER"
    attributes: JSON = {"mcp.method.name": method, **exchange.transport.network}
    if message.id is not None:
        attributes["jsonrpc.request.id"] = storable(str(message.id), 100)
    meta = message.params.get("_meta")
    carrier = (
        {k: v for k, v in meta.items() if isinstance(v, str)} if isinstance(meta, dict) else {}
    )
    # The client's span is the parent. That of the HTTP request, if there is one, becomes a link.
    ambient = trace.get_current_span().get_span_context()
    token = context.attach(propagate.extract(carrier, context.get_current()))
    is_remote = trace.get_current_span().get_span_context() != ambient
    try:
        with _tracer.start_as_current_span(
            method,
            kind=trace.SpanKind.SERVER,
            attributes=attributes,
            links=[trace.Link(ambient)] if is_remote and ambient.is_valid else [],
            record_exception=False,
            set_status_on_exception=False,
        ) as span:
            try:
                yield
            except MCPError as error:
                span.set_attribute("rpc.response.status_code", str(error.code))
                if error.code not in _MISTAKES and not 400 <= error.status < 500:
                    _fail(span, str(error.code))
                raise
            else:
                _note_result(span, exchange)
            finally:
                _note_target(span, exchange)
    finally:
        context.detach(token)


def _note_result(span: trace.Span, exchange: Exchange) -> None:
    if exchange.stopped is Stop.TIMEOUT:
        _fail(span, "timeout")
    elif isinstance(exchange.result, dict) and exchange.result.get("isError"):
        _fail(span, "tool_error")


def _note_target(span: trace.Span, exchange: Exchange) -> None:
    """Only what is declared goes into a name, so that strangers cannot make names without end."""
    method, params = exchange.message.method, exchange.message.params
    if method == "tools/call":
        span.set_attribute("gen_ai.operation.name", "execute_tool")
    if not exchange.is_identified:
        return
    caller, name, uri = exchange.caller, exchange.run_name or params.get("name"), params.get("uri")
    span.set_attribute("mcp.protocol.version", caller.revision.name)
    if caller.session:  # The id itself is a secret.
        span.set_attribute("mcp.session.id", caller.session.digest[:32])
    if kind := {"tools/call": "tool", "prompts/get": "prompt"}.get(method):
        declared = caller.registry.tools if kind == "tool" else caller.registry.prompts
        if isinstance(name, str) and (exchange.run_name or name in declared):
            span.update_name(f"{method} {name}")
            span.set_attribute(f"gen_ai.{kind}.name", name)
    found = isinstance(uri, str) and caller.registry.find_resource(uri)
    if found and method.startswith("resources/"):
        span.set_attribute("mcp.resource.uri", found[0].uri)


def _fail(span: trace.Span, kind: str) -> None:
    span.set_attribute("error.type", kind)
    span.set_status(trace.StatusCode.ERROR)
