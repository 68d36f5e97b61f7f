"""Tools that come from a source which is read only when they are first needed."""

import pytest

from mcp_tools.declarations.functions import Function
from mcp_tools.declarations.tools import Tool
from mcp_tools.exceptions import DeclarationError
from tests.support.http import text_of


def made(name):
    return Tool(handler=Function(lambda: name), name=name)


def test_a_source_is_read_once_at_first_use_and_sees_the_tools_so_far(registry, mcp):
    seen = []

    def source():
        seen.append(list(registry.tools))
        yield made("late")

    registry.add_source(source)
    registry.add_tool(made("early"))
    assert seen == []
    assert text_of(mcp.call_tool("late")) == "late"
    assert [tool.name for tool in mcp.list_tools()] == ["early", "late"] and seen == [["early"]]


def test_a_source_that_fails_never_leaves_part_of_its_tools(registry):
    names = ["new", "taken"]
    registry.add_tool(made("taken"))
    registry.add_source(lambda: map(made, names))
    for _ in range(2):
        with pytest.raises(DeclarationError, match="'taken' is declared twice"):
            list(registry.tools)
    names.pop()
    assert list(registry.tools) == ["taken", "new"]
