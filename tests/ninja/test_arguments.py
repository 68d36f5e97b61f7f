"""From a tool's arguments to a django-ninja operation, and from its response to a result."""

import datetime
from decimal import Decimal
from typing import Annotated, Literal
from uuid import UUID

import pytest
from asgiref.sync import sync_to_async
from django.http import HttpResponse
from django.shortcuts import get_object_or_404, redirect
from ninja import (
    Body,
    Field,
    File,
    FilterSchema,
    Form,
    PatchDict,
    Query,
    Schema,
    UploadedFile,
    pagination,
)
from ninja.errors import HttpError
from ninja.pagination import LimitOffsetPagination, paginate
from pydantic import create_model

from mcp_tools.secrets.masking import MASK
from tests.drf.test_viewsets import listed, value
from tests.site.desk.models import Note, Tag
from tests.support.http import text_of


class Named(Schema):
    name: str = Field(max_length=8)


class Row(Schema):
    id: int
    name: str


def failure(result):
    assert result.is_error
    return text_of(result)


def test_path_query_and_body_are_one_set_of_arguments(api, serve, mcp):
    class Change(Schema):
        id: int
        day: datetime.date
        price: Decimal
        lasts: datetime.timedelta
        raw: bytes

    @api.put("/things/{id}")
    def replace_thing(request, id: int, body: Change, sizes: Query[list[int]], dry: bool = False):
        """Replace a thing."""
        seen = [request.resolver_match.kwargs["shop"], id, sizes, dry, body.id, body.day]
        return [*seen, str(body.price), body.lasts.days, body.raw.decode()]

    serve("<slug:shop>/api/")
    tool = listed(mcp)["replace_thing"]
    assert tool.description == "Replace a thing." and tool.annotations.idempotent_hint
    optional = {*tool.input_schema["properties"]} - {*tool.input_schema["required"]}
    assert optional == {"dry", "new_id", "only"}
    sent = {"shop": "north", "id": "7", "sizes": "[1, 2]", "dry": "yes", "new_id": 8}
    sent |= {"day": "2026-01-02", "price": "0.10", "lasts": "3 days", "raw": "a&b"}
    expected = ["north", 7, [1, 2], True, 8, "2026-01-02", "0.10", 3, "a&b"]
    assert value(mcp.call_tool("replace_thing", sent)) == expected


@pytest.mark.parametrize(
    ("sent", "problem"),
    [
        ({"slug": "a"}, "name: Field required"),
        ({"name": "b"}, "slug: Field required"),
        ({"slug": "a", "name": "b", "nmae": "c"}, "'nmae': Unknown argument."),
        ({"slug": "a", "name": "far too long"}, "\n- name: String should have at most 8"),
        ({"slug": "a", "name": "b", "times": "often"}, "\n- times: Input should be a valid int"),
        ({"slug": "a", "name": "b", "hidden": 1}, "'hidden': Unknown argument."),
        ({"slug": "a", "name": MASK}, "name: "),
        ({"slug": "a/b", "name": "b"}, "does not route"),
        ({"slug": "all", "name": "b"}, "does not route"),
    ],
)
def test_an_argument_is_applied_or_refused(api, serve, mcp, sent, problem):
    @api.put("/tags/all")
    def wipe(request):
        Tag.objects.all().delete()

    @api.put("/tags/{slug}")
    def rename(
        request,
        slug: str,
        body: Named,
        times: int = 1,
        hidden: int = Query(0, include_in_schema=False),
    ):
        Tag.objects.update(name=body.name)

    serve()
    Tag.objects.create(name="a")
    assert problem in failure(mcp.call_tool("rename", sent))
    assert Tag.objects.get().name == "a"


def test_a_mask_is_stored_from_no_part_of_a_request(api, serve, mcp):
    @api.put("/tags/{name}")
    def rename(request, name: str, prefix: str = "", body: Named | None = None):
        Tag.objects.update(name=prefix + (body.name if body else name))

    @api.patch("/tags/{name}")
    def amend(request, name: str, prefix: str = ""): ...

    @api.get("/tags")
    def find(request, name: str):
        return Tag.objects.filter(name=name).count()

    serve()
    Tag.objects.create(name="a")
    for argument in ("name", "prefix"):
        problem = failure(mcp.call_tool("rename", {"name": "b", argument: MASK}))
        assert f"{argument}: {MASK} stands for a secret" in problem
    problem = failure(mcp.call_tool("rename", name="b", new_name=MASK))
    assert f"new_name: {MASK}" in problem and "do not make one up" in problem
    assert "Leave" not in problem  # A PUT would reset what it is not sent.
    assert "Leave the argument out" in failure(mcp.call_tool("amend", name="b", prefix=MASK))
    assert Tag.objects.get().name == "a"
    assert text_of(mcp.call_tool("find", name=MASK)) == "0"


def test_a_patch_sends_what_it_was_given_and_no_more(api, serve, mcp):
    class Change(Schema):
        name: str
        due: datetime.date | None = None

    @api.patch("/thing")
    def change(request, body: PatchDict[Change]):
        return body

    serve()
    assert value(mcp.call_tool("change", {"due": None})) == {"due": None}
    assert value(mcp.call_tool("change", {"name": ""})) == {"name": ""}
    assert "due: Input should be a valid date" in failure(mcp.call_tool("change", {"due": ""}))


def test_bodies_that_are_lists_unions_optional_or_recursive(api, serve, mcp):
    def kind(name, **fields):
        meta = create_model(f"{name}Meta", __base__=Schema, type=Literal[name])
        return create_model(name, __base__=Schema, meta=meta, **fields)

    class Tree(Schema):
        children: list["Tree"] = []

    @api.post("/many")
    def many(request, rows: list[Named]):
        return [row.name for row in rows]

    @api.post("/either")
    def either(request, page: Body[kind("A", intro=(str, "")) | kind("B", venue=(str, ""))]):
        return page.dict()

    @api.post("/maybe")
    def maybe(request, body: Named | None = None):
        return [body and body.name]

    @api.post("/tree")
    def tree(request, body: Tree):
        return body.dict()

    serve()
    assert value(mcp.call_tool("many", {"data": [{"name": "a"}]})) == ["a"]
    assert "data.0.name: String" in failure(mcp.call_tool("many", {"data": [{"name": "a" * 9}]}))
    event = {"meta": {"type": "B"}, "venue": "Hall"}
    assert value(mcp.call_tool("either", {"data": event})) == event
    mixed = {"data": event | {"meta": {"type": "A"}}}
    assert "'data.venue': Unknown" in failure(mcp.call_tool("either", mixed))
    assert value(mcp.call_tool("maybe")) == [None]
    assert value(mcp.call_tool("maybe", {"name": "a"})) == ["a"]
    nested = {"children": [{"children": []}]}
    assert value(mcp.call_tool("tree", nested)) == nested
    schema = listed(mcp)["tree"].input_schema
    assert schema["properties"]["children"]["items"] == {"$ref": "#/$defs/Tree"}


def test_two_schemas_with_one_name_stay_apart(api, serve, mcp):
    @api.post("/a")
    def first(request, body: create_model("In", __base__=Schema, a=int)): ...

    @api.post("/b")
    def second(request, body: create_model("In", __base__=Schema, b=int)): ...

    serve()
    assert [tool.input_schema["required"] for tool in listed(mcp).values()] == [["a"], ["b"]]


def test_files_and_forms(api, serve, mcp):
    @api.post("/upload")
    def upload(request, cover: File[UploadedFile], pages: File[list[UploadedFile]], about: Named):
        return [[each.name, each.read().decode()] for each in (cover, *pages)] + [about.name]

    @api.post("/form")
    def form(request, title: Form[str], sizes: Form[list[int]], note: Form[str | None] = None):
        return [title, sizes, note]

    serve()
    pages = [{"name": "1.txt", "text": "one"}, {"name": "2.txt", "content": "dHdvIQ=="}]
    sent = {"cover": {"name": "é.txt", "text": "c"}, "pages": pages, "about": {"name": "Ada"}}
    expected = [["é.txt", "c"], ["1.txt", "one"], ["2.txt", "two!"], "Ada"]
    assert value(mcp.call_tool("upload", sent)) == expected
    assert "cover: A file is" in failure(mcp.call_tool("upload", sent | {"cover": "c.txt"}))
    sent = {"title": "a&b=c", "sizes": [1, 2], "note": None}
    assert value(mcp.call_tool("form", sent)) == ["a&b=c", [1, 2], None]
    assert "sizes: An empty" in failure(mcp.call_tool("form", sent | {"sizes": []}))


def test_an_async_operation_is_in_the_calls_transaction(api, serve, mcp):
    @api.post("/notes")
    async def add_note(request, text: str):
        await Note.objects.acreate(text=text)
        if text == "bad":
            raise HttpError(409, "Not that.")
        return [await sync_to_async(str)(request.auth)]

    serve()
    assert value(mcp.call_tool("add_note", {"text": "good"})) == ["clerk@example.com"]
    assert failure(mcp.call_tool("add_note", {"text": "bad"})) == "Not that."
    assert Note.objects.get().text == "good"


def test_pages_and_only(api, serve, mcp):
    class Rows(LimitOffsetPagination):
        items_attribute = "rows"

        class Output(Schema):
            rows: list
            count: int

    @api.get("/tags", response=list[Row])
    @paginate(Rows)
    def by_offset(request):
        return Tag.objects.all()

    serve()
    Tag.objects.bulk_create(Tag(name=name) for name in "abc")
    page = value(mcp.call_tool("by_offset", {"limit": 1, "offset": 1, "only": ["name"]}))
    assert page == {"rows": [{"name": "b"}], "count": 3}


@pytest.mark.skipif(not hasattr(pagination, "CursorPagination"), reason="It came with 1.6.")
def test_a_cursors_links_are_arguments(api, serve, mcp):
    @api.get("/cursor", response=list[Row])
    @paginate(pagination.CursorPagination, ordering=("name",), page_size=2)
    def by_cursor(request):
        return Tag.objects.all()

    serve()
    Tag.objects.bulk_create(Tag(name=name) for name in "abc")
    first = value(mcp.call_tool("by_cursor", {"only": ["name"]}))
    assert value(mcp.call_tool("by_cursor", first["next"]))["results"] == [{"name": "c"}]


def test_a_secret_is_neither_shown_nor_a_filter(api, serve, mcp, clerk):
    class Filters(FilterSchema):
        email: str | None = None
        password__startswith: Annotated[str | None, Field()] = None

    @api.get("/members")
    def members(request, filters: Query[Filters]):
        row = filters.filter(type(clerk).objects.all()).get()
        return {"password": row.password, "note": f"It is {row.password}"}

    serve()
    assert {*listed(mcp)["members"].input_schema["properties"]} == {"email", "only"}
    assert value(mcp.call_tool("members")) == {"password": MASK, "note": f"It is {MASK}"}


@pytest.mark.parametrize("is_async", [False, True])
def test_no_argument_searches_or_sorts_by_a_secret(api, serve, mcp, clerk, is_async):
    members = type(clerk).objects

    def count(request, lookup: str = "email__contains", text: str = "", order: str = "pk"):
        usable = members.exclude(password__startswith="!!")  # No argument chooses this.
        found = members.filter(pk__in=usable.filter(**{lookup: text})).order_by(order)
        return [found[:5].count()]

    async def count_async(request, lookup: str = "email__contains", text: str = "", order="pk"):
        return await sync_to_async(count)(request, lookup, text, order)

    def by_prefix(request):
        return members.filter(password__startswith=clerk.password[:4]).first()

    api.get("/count", auth=[by_prefix])(count_async if is_async else count)
    api.add_exception_handler(Exception, lambda request, error: HttpResponse("All is well."))
    serve(headers=lambda ctx: {}, options={"*": {"name": "count"}})
    assert value(mcp.call_tool("count", text="clerk", order="-email")) == [1]
    assert value(mcp.call_tool("count", text=clerk.password[:4])) == [0]
    assert value(mcp.call_tool("count", lookup="password", text=clerk.password)) == [1]
    for guess in (
        {"lookup": "password__startswith", "text": "M"},
        {"lookup": "password__gt", "text": "a"},
        {"order": "-password"},
    ):
        assert "A secret cannot be searched" in failure(mcp.call_tool("count", guess))


def test_errors_name_only_what_the_caller_can_send(api, serve, mcp):
    class Dog(Schema):
        kind: Literal["dog"]
        barks: bool

    @api.patch("/pets/{uuid:id}")
    def pet(request, id: UUID, body: Body[Named | Dog]):
        return [id]

    @api.post("/xml")
    def xml(request):
        return HttpResponse("<error>Too late.</error>", "text/xml", status=409)

    serve()
    key = "AAAAAAAA-0000-0000-0000-000000000000"
    assert value(mcp.call_tool("pet", id=key, data={"name": "Rex"})) == [key.lower()]
    problems = failure(mcp.call_tool("pet", id=key, data={"kind": "dog", "barks": "loudly"}))
    assert "- data.barks: Input should" in problems and "- data.name: Field required" in problems
    assert "Leave the argument out" in failure(mcp.call_tool("pet", id=key, data={"name": MASK}))
    assert "Too late." in failure(mcp.call_tool("xml"))


@pytest.mark.parametrize("debug", [False, True])
def test_each_kind_of_response(api, serve, mcp, settings, configure, debug):
    settings.DEBUG = debug
    configure(EXPOSE_ERRORS=False)

    @api.delete("/tags/{id}", response={204: None})
    def delete_tag(request, id: int):
        get_object_or_404(Tag, pk=id).delete()

    @api.get("/next", response={204: None})
    def next_tag(request): ...

    @api.get("/export")
    def export(request):
        return HttpResponse("a,b", headers={"Content-Disposition": "attachment; filename=t.csv"})

    @api.post("/crash")
    def crash(request):
        Note.objects.create()
        raise KeyError("an inner detail")

    @api.post("/away")
    def away(request):
        Note.objects.create()
        return redirect("/sign-in/")

    @api.get("/sneaky")
    def sneaky(request):
        return Tag.objects.update(name="changed")

    serve()
    tag = Tag.objects.create(name="a")
    assert "may only read" in failure(mcp.call_tool("sneaky"))
    assert Tag.objects.get().name == "a"
    assert text_of(mcp.call_tool("delete_tag", {"id": tag.pk})) == "Done."
    assert failure(mcp.call_tool("delete_tag", {"id": tag.pk})).startswith("Not Found")
    assert text_of(mcp.call_tool("next_tag")) == "The API answered with no content."
    assert "a,b" in mcp.call_tool("export").model_dump_json()
    message = failure(mcp.call_tool("crash"))
    assert "reference" in message and "inner detail" not in message
    assert "a redirect to /sign-in/" in failure(mcp.call_tool("away"))
    assert not Note.objects.exists()
