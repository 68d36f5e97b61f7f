"""TRACING: a worker's run of a stored call is a span in the trace of the request that stored it."""

import json
from collections.abc import Iterator
from contextlib import contextmanager

from mcp_tools.conf import get_settings
from mcp_tools.models import StoredCall
from mcp_tools.models.stored import Status


def current_trace() -> dict[str, str]:
    carrier: dict[str, str] = {}
    if get_settings().TRACING:
        from opentelemetry import propagate  # It is optional.

        propagate.inject(carrier)
    return carrier


@contextmanager
def span_of(call: StoredCall) -> Iterator[None]:
    if not get_settings().TRACING:
        yield
        return
    from opentelemetry import propagate, trace

    with trace.get_tracer("mcp_tools").start_as_current_span(
        f"execute_tool {call.tool}",
        propagate.extract(json.loads(call.caller or "{}").get("trace", {})),
        trace.SpanKind.CONSUMER,
        {"gen_ai.operation.name": "execute_tool", "gen_ai.tool.name": call.tool},
        record_exception=False,
        set_status_on_exception=False,
    ) as span:
        yield
        is_error = json.loads(call.result or "{}").get("isError")
        if is_error or call.status == Status.FAILED:
            span.set_attribute("error.type", "tool_error")
            span.set_status(trace.StatusCode.ERROR)
