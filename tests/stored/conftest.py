from datetime import timedelta

import pytest
from django.utils import timezone

from mcp_tools import Context
from mcp_tools.models import StoredCall
from mcp_tools.testing import MCPClient
from tests.site.desk.models import Note

TASKS = {"elicitation": {}, "extensions": {"io.modelcontextprotocol/tasks": {}}}


def write(text: str, ctx: Context) -> dict:
    """Write a note."""
    Note.objects.create(text=text)
    return {"by": ctx.user.get_username()}


def notes():
    return list(Note.objects.order_by("pk").values_list("text", flat=True))


def start(client, tool="write", **arguments):
    """The id of the call that was stored."""
    result = client.call_tool(tool, arguments)
    assert not result.is_error, result
    return result.structured_content["call_id"]


def age(call_id, field, **amount):
    StoredCall.objects.filter(pk=call_id).update(**{field: timezone.now() - timedelta(**amount)})


@pytest.fixture
def approver(registry, boss):
    return MCPClient(boss, registry=registry)
