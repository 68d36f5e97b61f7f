import pytest

from tests.support.http import text_of


@pytest.fixture
def declared(registry, mcp):
    """Declare the only tool, named "it", and return its definition."""

    def declared(handler, **options):
        registry.tools.clear()
        registry.tool(handler, name="it", **options)
        return mcp.request("tools/list")["tools"][0]

    return declared


@pytest.fixture
def receive(declared, mcp):
    """What a tool gets for one argument, or else the text of the refusal."""

    def receive(annotation, sent, default=...):
        received = []

        def handler(value, *, other: int = 0):
            received.append(value)

        handler.__annotations__["value"] = annotation
        handler.__defaults__ = None if default is ... else (default,)
        declared(handler)
        result = mcp.call_tool("it", value=sent)
        return text_of(result) if result.is_error else received[0]

    return receive


@pytest.fixture
def returning(declared, mcp):
    """A tool's output schema, and its result as it is sent."""

    def returning(annotation, value):
        def handler():
            return value

        handler.__annotations__ = {} if annotation is ... else {"return": annotation}
        return declared(handler).get("outputSchema"), mcp.request("tools/call", {"name": "it"})

    return returning
