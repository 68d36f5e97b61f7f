"""A write's body reaches the serializer whole, and a result can be sent back."""

import random
import uuid
from datetime import UTC, date, datetime, time, timedelta
from decimal import Decimal

import pytest
from django.core.files.base import ContentFile
from rest_framework import parsers, viewsets
from rest_framework import serializers as s
from rest_framework.response import Response

from mcp_tools.changes.log import changes_of
from mcp_tools.drf import register_model, register_viewset
from mcp_tools.models import ToolCall
from mcp_tools.secrets.masking import MASK
from tests.changes.conftest import _fresh_content_types, tables  # noqa: F401
from tests.changes.models import Gauge, Label, Shelf
from tests.drf.test_viewsets import listed, value
from tests.site.desk import api
from tests.site.desk.models import Project, Tag, Ticket
from tests.support.http import text_of

FORMS = [parsers.FormParser, parsers.MultiPartParser]
FIELDS = {
    Gauge: ["reading", "total", "interval", "day", "hour", "data", "text", "serial"],
    Shelf: ["code", "name", "stock", "doubled", "price", "extra", "checked_at", "labels"],
    Ticket: ["title", "priority", "closed", "due", "project", "tags", "attachment"],
}
TEXTS = ["a", " padded ", "two\r\nlines\n", "null", "12", '{"a": 1}', "Cafe\u0301", "<b>", "휴가"]
JSONS = [None, {}, [], [1, 2], {"a": [None, {"b": ""}]}, "", "null", "[1]", "text", 0, 1.5, False]


def viewset_for(model, **attributes):
    meta = type("Meta", (), {"model": model, "fields": ["id", *FIELDS[model]]})
    serializer = type("Shown", (s.ModelSerializer,), {"Meta": meta})
    attributes |= {"queryset": model.objects.all(), "serializer_class": serializer}
    return type("Rows", (viewsets.ModelViewSet,), attributes)


def random_rows(pick, number, user):
    yield Gauge.objects.create(
        reading=pick([None, 0.0, 0.1, -1e300]),
        total=pick([None, 0, 2**63 - 1]),
        interval=pick(
            [None, timedelta(), timedelta(seconds=90), timedelta(-1, 0, 7), timedelta(400)]
        ),
        day=pick([None, date(2024, 2, 29)]),
        hour=pick([None, time(), time(1, 2, 3, 4)]),
        data=pick(JSONS),
        text=pick(TEXTS),
        serial=pick([None, uuid.UUID(int=number)]),
    )
    shelf = Shelf.objects.create(
        code=f"{number}{pick(TEXTS)}",
        name=pick(TEXTS),
        price=pick([None, Decimal("0.10"), Decimal("-99999.99")]),
        extra=pick(JSONS),
        # The second is in the hour that the clocks repeat.
        checked_at=pick(
            [None, datetime(2026, 10, 25, 1, 30, 0, 5, UTC), datetime(2026, 7, 1, tzinfo=UTC)]
        ),
    )
    shelf.labels.add(*(Label.objects.create(text=pick(TEXTS)) for _ in range(pick([1, 2]))))
    yield shelf
    ticket = Ticket.objects.create(
        owner=user,
        title=pick(TEXTS),
        priority=pick([1, 2]),
        closed=pick([True, False]),
        project=pick([None, Project.objects.create(name=pick(TEXTS))]),
        attachment=pick(["", ContentFile(b"kept", "a é.txt")]),
    )
    ticket.tags.add(*(Tag.objects.create(name=f"{number}{n}") for n in range(pick([0, 2]))))
    yield ticket


@pytest.mark.usefixtures("tables")
@pytest.mark.parametrize("source", ["json", "forms", "model"])
def test_a_result_that_is_sent_back_changes_nothing(registry, mcp, boss, source):
    mcp.user, pick = boss, random.Random(source).choice
    for model, fields in FIELDS.items():
        if source == "model":
            actions = ["retrieve", "update", "partial_update"]
            register_model(model, fields, actions=actions, registry=registry)
        else:
            forms = {"parser_classes": FORMS} if source == "forms" else {}
            register_viewset(viewset_for(model, **forms), registry=registry)
    for number in range(10):
        for row in random_rows(pick, number, boss):
            name = row._meta.model_name
            shown = value(mcp.call_tool(f"retrieve_{name}", id=row.pk))
            tool = f"{pick(['update', 'partial_update'])}_{name}"
            assert value(mcp.call_tool(tool, shown)) == shown
            assert not (changes_of(ToolCall.objects.latest("pk")) or {}).get("rows"), shown
    assert value(mcp.call_tool(tool, shown | {"title": "Other"}))
    (change,) = changes_of(ToolCall.objects.latest("pk"))["rows"]
    assert [field["name"] for field in change["fields"]] == ["title"]


@pytest.fixture
def ticket(mcp):
    file, project = ContentFile(b"kept", "a.txt"), Project.objects.create(name="Roof")
    values = {"due": "2026-03-01", "attachment": file, "project": project, "title": "Old"}
    return Ticket.objects.create(owner=mcp.user, team=mcp.user.team, **values)


@pytest.mark.parametrize("tool", ["update_ticket", "partial_update_ticket"])
def test_what_cannot_be_set_may_only_be_repeated(registry, mcp, ticket, tool):
    register_viewset(api.TicketViewSet, registry=registry)
    shown = value(mcp.call_tool("retrieve_ticket", id=ticket.pk))
    assert value(mcp.call_tool(tool, shown | {"title": "New"})) == shown | {"title": "New"}
    signed = f"{shown['attachment']}?Expires=1&Signature=b"
    assert value(mcp.call_tool(tool, shown | {"attachment": signed})) == shown
    for edit, problem in [
        ({"closed": True}, "closed: It is read-only."),
        ({"attachment": "http://testserver/media/b.txt"}, "attachment: A file is an object"),
        ({"titel": "New"}, "'titel': Unknown argument"),
        ({"due": ""}, "due: A blank is ambiguous here. Send null to empty it"),
        ({"priority": ""}, "priority: A blank is ambiguous here. Send a value"),
    ]:
        assert problem in text_of(mcp.call_tool(tool, shown | edit))
    emptied = value(mcp.call_tool(tool, shown | {"project": "", "due": None}))
    assert emptied == shown | {"project": None, "due": None}
    assert value(mcp.call_tool(tool, emptied | {"due": ""})) == emptied


def test_a_read_may_have_a_serializer_of_its_own(registry, mcp, ticket):
    class Nested(s.ModelSerializer):
        owner = s.StringRelatedField()

        class Meta:
            model, fields, depth = Ticket, ["id", "title", "owner", "project"], 1

    class Tickets(api.TicketViewSet):
        def get_serializer_class(self):
            return Nested if self.action == "retrieve" else api.TicketSerializer

    register_viewset(Tickets, registry=registry)
    shown = value(mcp.call_tool("retrieve_ticket", id=ticket.pk))
    changed = value(mcp.call_tool("update_ticket", shown | {"title": "New"}))
    assert (changed["title"], changed["project"]) == ("New", ticket.project_id)


def test_a_nested_row_may_repeat_its_read_only_fields(registry, mcp, ticket):
    class Inner(s.Serializer):
        id, name, size = s.IntegerField(read_only=True), s.CharField(), s.IntegerField(default=3)

    class Outer(s.Serializer):
        project = Inner()

        def update(self, row, values):
            row.project.name = values["project"]["name"]
            return row

    register_viewset(
        api.TicketViewSet, actions={"update": {"serializer": Outer}}, registry=registry
    )

    def send(**edit):
        project = {"id": ticket.project_id, "name": "Wall", **edit}
        return mcp.call_tool("update_ticket", id=ticket.pk, project=project)

    assert value(send())["project"]["name"] == "Wall"
    assert "project.id: It is read-only" in text_of(send(id=0))
    assert "project.size: A blank is ambiguous" in text_of(send(size=""))


@pytest.mark.usefixtures("tables")
def test_a_format_that_shows_less_does_not_cut_the_stored_value(registry, mcp, settings):
    settings.REST_FRAMEWORK = {"DATETIME_FORMAT": "%Y-%m-%d %H:%M"}
    moment = datetime(2026, 7, 1, 9, 30, 15, tzinfo=UTC)
    shelf = Shelf.objects.create(code="a", checked_at=moment)
    register_viewset(viewset_for(Shelf), registry=registry)
    shown = value(mcp.call_tool("retrieve_shelf", id=shelf.pk, only=["id", "checked_at"]))
    assert value(mcp.call_tool("partial_update_shelf", shown))
    assert Shelf.objects.get().checked_at == moment


class Size(s.Serializer):
    width = s.IntegerField(allow_null=True)
    marks = s.ListField(child=s.CharField(), required=False)


class Parcel(s.Serializer):
    size = Size(required=False, allow_null=True)
    lines = Size(many=True, required=False)
    extra = s.JSONField(required=False)
    grid = s.ListField(child=s.ListField(child=s.IntegerField()), required=False)
    is_fragile = s.BooleanField(required=False)


class Parcels(viewsets.GenericViewSet):
    parser_classes, serializer_class = FORMS, Parcel

    def create(self, request):
        (serializer := self.get_serializer(data=request.data.copy())).is_valid(raise_exception=True)
        return Response(serializer.validated_data)


@pytest.mark.parametrize(
    "body",
    [
        {"size": {"width": 3, "marks": ["a", "b"]}},
        {"size": {"width": None}},
        {"lines": [{"width": 1, "marks": ["a", "b"]}, {"width": None, "marks": []}]},
        {"grid": [[1, 2], [3]]},
        *({"extra": extra} for extra in ([1, 2], {"a": [True]}, "text", [], False)),
    ],
)
def test_a_view_that_takes_only_forms_gets_the_whole_body(registry, mcp, body):
    register_viewset(Parcels, "parcel", registry=registry)
    assert value(mcp.call_tool("create_parcel", body)) == body


@pytest.mark.parametrize("body", [{"size": None}, {"lines": []}, {"grid": []}])
def test_what_a_form_cannot_say_is_refused(registry, mcp, body):
    register_viewset(Parcels, "parcel", registry=registry)
    assert "takes only forms" in text_of(mcp.call_tool("create_parcel", body))


def test_no_field_of_a_form_keeps_only_the_last_of_a_list(registry, mcp):
    class ByHand(Parcels):
        def update(self, request, pk):
            return Response({"one": request.data["one"], "all": request.data.getlist("all")})

    register_viewset(ByHand, "parcel", registry=registry)
    got = value(mcp.call_tool("update_parcel", id=1, one=[1, 2], all=[1, 2]))
    assert got == {"one": "[1,2]", "all": ["1", "2"]}
    said = text_of(mcp.call_tool("create_parcel", size={"width": [1, 2]}))
    assert "size.width: Input should be of type integer." in said


def test_a_files_url_is_absolute_though_the_serializer_has_no_request(registry, mcp, ticket):
    register_viewset(api.TicketViewSet, registry=registry)
    url = value(mcp.call_tool("rename_ticket", id=ticket.pk, prefix="Re"))["attachment"]
    assert url == value(mcp.call_tool("retrieve_ticket", id=ticket.pk))["attachment"]
    assert url.startswith("http")


def test_a_read_explains_the_codes_of_a_field_that_cannot_be_set(registry, mcp, boss):
    class Shown(s.Serializer):
        ticket = type("Coded", (api.TicketSerializer,), {"priority": s.IntegerField()})()

    register_viewset(api.TicketViewSet, actions={"list": {"serializer": Shown}}, registry=registry)
    legend = "Codes: ticket.priority (1 = Can wait; 2 = Urgent)."
    assert listed(mcp)["list_ticket"].description.endswith(legend)


def test_a_read_only_secret_is_repeated_by_its_mask_and_cannot_be_guessed(registry, mcp, ticket):
    class WithSecret(api.TicketSerializer):
        api_key = s.CharField(source="owner.email", read_only=True)

        class Meta:
            model, fields = Ticket, ["id", "title", "api_key"]

    register_viewset(
        type("It", (api.TicketViewSet,), {"serializer_class": WithSecret}), registry=registry
    )
    shown = value(mcp.call_tool("retrieve_ticket", id=ticket.pk))
    assert shown["api_key"] == MASK and value(mcp.call_tool("update_ticket", shown)) == shown
    right, wrong = (
        mcp.call_tool("update_ticket", shown | {"api_key": guess})
        for guess in (mcp.user.email, "other")
    )
    assert right.is_error and text_of(right) == text_of(wrong)


def serve_shelves(registry, fields, **attributes):
    meta = type("Meta", (), {"model": Shelf, "fields": list(fields)})
    serializer = type("Shelves", (s.ModelSerializer,), {**fields, "Meta": meta})
    attributes |= {"queryset": Shelf.objects.all(), "serializer_class": serializer}
    register_viewset(type("View", (viewsets.ModelViewSet,), attributes), registry=registry)


@pytest.mark.parametrize("parser_classes", [[parsers.JSONParser], FORMS])
def test_a_key_that_another_field_reads_is_taken_and_kept(registry, mcp, tables, parser_classes):  # noqa: F811
    class Amount(s.IntegerField):  # As django-money's, whose currency is a read-only field.
        def get_value(self, data):
            amount = super().get_value(data)
            return amount if amount is s.empty else (amount, data.get("name", "default"))

        def to_internal_value(self, data):
            return {"stock": int(data[0]), "name": data[1]}

        def to_representation(self, row):
            return row.stock

    fields = {"stock": Amount(source="*"), "name": s.ReadOnlyField()}
    serve_shelves(registry, fields, parser_classes=parser_classes)
    key = Shelf.objects.create(code="a", name="USD", stock=1).pk
    for tool, sent, stored in [
        ("update_shelf", {"stock": 1, "name": "USD"}, (1, "USD")),
        ("partial_update_shelf", {"stock": 2}, (2, "USD")),
        ("partial_update_shelf", {"name": "JPY"}, (2, "JPY")),
        ("update_shelf", {"stock": 3, "name": "CHF"}, (3, "CHF")),
    ]:
        value(mcp.call_tool(tool, id=key, **sent))
        assert Shelf.objects.values_list("stock", "name").get() == stored


@pytest.mark.parametrize(
    "field, empty, full",
    [
        (s.ListField(child=s.CharField()), [], ["a"]),
        (Size(allow_null=True), {"width": 1, "marks": []}, {"width": 1, "marks": ["a"]}),
    ],
)
def test_in_a_form_what_is_empty_may_stay_so(registry, mcp, tables, field, empty, full):  # noqa: F811
    def update(self, row, data):
        Shelf.objects.update(**data)
        return Shelf.objects.get()

    serve_shelves(registry, {"name": s.CharField(), "extra": field}, parser_classes=FORMS)
    registry.tools["update_shelf"].handler.action.viewset.serializer_class.update = update
    key = Shelf.objects.create(code="a", name="Old", extra=empty).pk
    sent = {"name": "New", "extra": empty}
    assert value(mcp.call_tool("update_shelf", id=key, **sent)) == sent
    Shelf.objects.update(extra=full)
    assert "takes only forms" in text_of(mcp.call_tool("update_shelf", id=key, **sent))
    assert Shelf.objects.get().extra == full
