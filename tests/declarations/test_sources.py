"""A whole source of tools, as docs/architecture.md describes one: each model form edits a row."""

import pytest
from asgiref.sync import sync_to_async
from django import forms
from django.shortcuts import get_object_or_404

import mcp_tools
from mcp_tools.declarations.handlers import Bound, Target
from mcp_tools.declarations.tools import Tool
from mcp_tools.models import AccessToken, StoredCall
from mcp_tools.models.audit import Change
from mcp_tools.schemas.arguments import Tidier
from mcp_tools.schemas.errors import refuse
from mcp_tools.schemas.forms import form_schema, key_schema
from mcp_tools.schemas.json_schema import published_input
from mcp_tools.schemas.results import data_result
from mcp_tools.sources.expect import expecting
from mcp_tools.testing import MCPClient, MCPError
from tests.site.desk.models import Member
from tests.support.http import Routed, text_of


class FormTool:
    """Both a Handler and its Contract. It has no URL, so the core makes its site pass."""

    is_async = is_lazy = has_own_request = is_recursive = hides_arguments = False
    is_from_site = is_plain_write = True
    output_schema = None

    def __init__(self, form):
        self.form, self.model, self.location = form, form._meta.model, form.__qualname__
        self.summary = self.description = form.__doc__
        schema = form_schema(form.base_fields, is_new=True)
        schema["properties"]["id"] = key_schema(self.model._meta.pk)
        self.input_schema = published_input(schema)
        self.contract = expecting(self)

    def is_plainly_sound(self):
        return True

    def bind(self, arguments, context):
        tidier = Tidier(self.input_schema)
        arguments = tidier.tidy(arguments)
        if tidier.problems:
            raise refuse(tidier.problems)
        row = get_object_or_404(self.model, pk=arguments.get("id"))
        form = self.form(arguments, instance=row)
        if not form.is_valid():
            raise refuse([f"{name}: {errors[0]}" for name, errors in form.errors.items()])

        def shown():
            return self.model.objects.values().get(pk=row.pk)

        def run():
            form.save()
            return shown()

        return Bound(run, arguments, lambda: [Target(self.model, [row.pk], form.fields)], shown)

    def tool_result(self, value):
        return data_result(value)


class AsyncFormTool(FormTool):
    is_async = True

    def bind(self, arguments, context):
        bound = super().bind(arguments, context)
        return bound._replace(run=sync_to_async(bound.run))


class MoveForm(forms.ModelForm):
    """Move a member to another team."""

    class Meta:
        model = Member
        fields = ["team"]


@pytest.fixture
def offer(declare):
    def offer(kind=FormTool, **options):
        tool = Tool(handler=kind(MoveForm), name="move", permission="desk.change_member", **options)
        mcp_tools.registry.add_tool(tool)

    return offer


def team_of(member):
    return Member.objects.get(pk=member.pk).team


def test_its_calls_are_checked_and_recorded(offer, boss, clerk):
    offer()
    move = {"id": str(clerk.pk), "team": "blue"}
    with pytest.raises(MCPError):
        MCPClient(clerk).call_tool("move", move)
    client = MCPClient(boss)
    assert "at most 20" in text_of(client.call_tool("move", move, team="x" * 21))
    assert "Unknown argument" in text_of(client.call_tool("move", move, taem="x"))
    assert client.call_tool("move", move, expect={"team": "green"}).is_error
    assert team_of(clerk) == "red"
    assert (
        client.call_tool("move", move, expect={"team": "red"}).structured_content["team"] == "blue"
    )
    assert Change.objects.count() == 1


def test_an_approved_call_overwrites_no_later_edit(offer, boss, clerk):
    offer(approval=True)
    MCPClient(boss).call_tool("move", id=str(clerk.pk), team="blue")
    Member.objects.filter(pk=clerk.pk).update(team="green")
    call = StoredCall.objects.get()
    MCPClient(Member.objects.make("approver", is_superuser=True, is_staff=True)).approve(call.pk)
    MCPClient(boss).finish(call.pk)
    assert team_of(clerk) == "green"


@pytest.mark.django_db(transaction=True)
@pytest.mark.parametrize("kind", [FormTool, AsyncFormTool])
def test_its_results_are_masked(offer, boss, clerk, kind):
    offer(kind)
    client = Routed(token=AccessToken.objects.issue(boss)[1])
    text = client.text("move", id=str(clerk.pk), team="blue")
    assert '"team":"blue"' in text and clerk.password not in text
