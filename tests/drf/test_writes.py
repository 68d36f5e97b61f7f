"""A write keeps what others wrote, and nothing runs for arguments that are refused."""

from concurrent.futures import ThreadPoolExecutor

import pytest
from django.core import mail
from django.db import OperationalError, connection, connections, transaction
from django.shortcuts import get_object_or_404
from django.urls import include, path
from drf_spectacular.utils import OpenApiParameter, extend_schema
from rest_framework import views
from rest_framework.response import Response

from mcp_tools.drf import register_api, register_model, register_viewset
from mcp_tools.models import StoredCall, ToolSetting
from mcp_tools.testing import MCPClient
from tests.drf.test_awkward_views import at
from tests.drf.test_viewsets import value
from tests.site.desk import api
from tests.site.desk.models import Member, Note, Project, Ticket
from tests.stored.conftest import start
from tests.support.http import text_of


class Plain(views.APIView):
    def get_object(self, number):
        return get_object_or_404(Ticket, pk=number, team=self.request.user.team)

    def delete(self, request, pk):
        self.get_object(pk).delete()
        return Response(status=204)


@pytest.fixture
def approve(tenants, site, registry, mcp, boss):
    site(
        path("api/", include(api.router.urls)),
        path("api/plain/<int:pk>/", Plain.as_view(), name="plain"),
    )
    waits = {"approval": True}
    register_viewset(
        api.TicketViewSet, "direct", {"rename": waits}, middleware=False, registry=registry
    )
    register_api("api/", writes=True, options={"*": waits}, registry=registry)
    actions = {"partial_update": waits, "destroy": waits}
    register_model(
        Ticket, ["title", "priority"], basename="row", actions=actions, registry=registry
    )
    mcp.user = Member.objects.make("writer", "change_ticket", "delete_ticket", is_staff=True)

    def approve(call_id):
        MCPClient(boss, registry=registry).approve(call_id)
        return mcp.finish(call_id)

    return approve


@pytest.mark.parametrize(
    "tool, arguments",
    [
        ("partial_update_ticket", {"title": "Agent's"}),
        ("update_ticket", {"title": "Agent's"}),
        ("destroy_ticket", {}),
        ("close_ticket", {}),
        ("rename_direct", {"prefix": "Re: "}),
        ("delete_plain", {}),
        ("partial_update_row", {"title": "Agent's"}),
        ("destroy_row", {}),
    ],
)
def test_a_waiting_change_does_not_overwrite_an_edit(approve, mcp, tool, arguments):
    def state():
        return list(Ticket.objects.values_list("title", "closed"))

    ticket = Ticket.objects.create(owner=mcp.user, team="red", title="Old")
    call_id = start(mcp, tool, id=ticket.pk, **arguments)
    assert state() == [("Old", False)]
    Ticket.objects.update(title="Newer")
    assert approve(call_id).structured_content["status"] == "awaiting_approval"
    assert state() == [("Newer", False)]
    assert not approve(call_id).is_error and state() != [("Newer", False)]


@pytest.mark.parametrize("tool", ["partial_update_ticket", "partial_update_row"])
def test_an_edit_of_another_field_does_not_hold_it_up(approve, mcp, tool):
    ticket = Ticket.objects.create(owner=mcp.user, team="red")
    call_id = start(mcp, tool, id=ticket.pk, title="Agent's")
    Ticket.objects.update(priority=2)
    approve(call_id)
    assert list(Ticket.objects.values_list("title", "priority")) == [("Agent's", 2)]


def test_a_row_out_of_reach_waits_and_fails_as_a_missing_one_does(approve, mcp, boss):
    hidden = Ticket.objects.create(owner=boss, team="blue")
    calls = [start(mcp, "destroy_ticket", id=id) for id in (hidden.pk, 999)]
    Ticket.objects.update(title="Newer")
    first, second = map(approve, calls)
    assert first.is_error and text_of(first) == text_of(second)
    assert StoredCall.objects.values("status").distinct().order_by().count() == 1


@pytest.mark.skipif(connection.vendor != "postgresql", reason="needs PostgreSQL")
@pytest.mark.parametrize("atomic", [True, False])
def test_a_models_update_keeps_a_concurrent_edit_and_locks_only_its_row(
    transactional_db, registry, mcp, boss, monkeypatch, atomic
):
    project = Project.objects.create(name="Roof")
    ticket, other = (Ticket.objects.create(owner=boss, project=project) for _ in range(2))
    edits, seen = [], {}

    def elsewhere(work):
        def run():
            try:
                with transaction.atomic():
                    return work()
            except OperationalError:
                return "locked"
            finally:
                connections.close_all()

        with ThreadPoolExecutor(1) as pool:
            return pool.submit(run).result()

    def lock(row, strength="UPDATE"):
        with connections["default"].cursor() as cursor:
            table = row._meta.db_table
            cursor.execute(f"SELECT FROM {table} WHERE id = %s FOR {strength} NOWAIT", [row.pk])
        return "free"

    def rows(ctx):
        return Ticket.objects.filter(project__name="Roof").select_related("project").distinct()

    def edit_after_the_first_read(execute, sql, *arguments):
        result = execute(sql, *arguments)
        if 'FROM "desk_ticket"' in sql and not edits:
            edits.append(elsewhere(lambda: Ticket.objects.update(priority=2)))
        return result

    def clean(row):
        seen["row"] = elsewhere(lambda: lock(ticket))
        seen["pointing to it"] = elsewhere(lambda: lock(ticket, "KEY SHARE"))
        seen["others"] = [elsewhere(lambda row=row: lock(row)) for row in (other, project)]

    monkeypatch.setattr(Ticket, "clean", clean)
    actions = {"partial_update": {"atomic": atomic}}
    register_model(Ticket, ["title"], actions=actions, queryset=rows, registry=registry)
    mcp.user = boss
    with connection.execute_wrapper(edit_after_the_first_read):
        value(mcp.call_tool("partial_update_ticket", id=ticket.pk, title="New"))
    ticket.refresh_from_db()
    assert (ticket.title, ticket.priority) == ("New", 2)
    assert seen == {"row": "locked", "pointing to it": "free", "others": ["free", "free"]}


class Mails(views.APIView):
    runs = 0

    def get(self, request):
        Mails.runs += 1
        mail.send_mail("Sent", "", None, ["someone@example.com"])
        return Response(status=204)

    post = delete = get


@pytest.mark.parametrize("tool", ["get_it", "post_it", "delete_it"])
def test_a_write_is_not_run_for_an_unknown_argument(site, registry, mcp, tool):
    site(at(Mails))
    writes = {"get_it": {"annotations": {"readOnlyHint": False}}}
    register_api("api/", writes=True, options=writes, registry=registry)
    runs = Mails.runs
    assert "Unknown argument" in text_of(mcp.call_tool(tool, dry_run=True)) and Mails.runs == runs


@pytest.mark.parametrize("read_only", [None, False])
def test_a_read_that_is_tried_and_refused_sends_no_mail(serve, mcp, read_only):
    serve(at(Mails))
    ToolSetting.objects.create(registry="test", name="get_it", read_only=read_only)
    assert "Unknown argument" in text_of(mcp.call_tool("get_it", dry_run=True))
    assert mail.outbox == []


def test_djangos_limits_do_not_apply_to_our_own_request(serve, mcp, settings):
    class Counts(views.APIView):
        @extend_schema(parameters=[OpenApiParameter("id", int, many=True)])
        def get(self, request):
            return Response(len(request.query_params.getlist("id")))

        def post(self, request):
            Note.objects.create()
            return Response(len(request.POST.getlist("id")))

    serve(at(Counts))
    ids = list(range(settings.DATA_UPLOAD_MAX_NUMBER_FIELDS + 1))
    assert [value(mcp.call_tool(tool, id=ids)) for tool in ("get_it", "post_it")] == [len(ids)] * 2
