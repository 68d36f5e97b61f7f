"""A table holds what paging and viewing give the same user, however the site decides that."""

import datetime
import functools
import json
import random
import types
from decimal import Decimal
from functools import wraps
from zoneinfo import ZoneInfo

import pytest
from django import forms
from django.conf import settings as django_settings
from django.contrib import admin
from django.contrib.admin import AdminSite
from django.contrib.admin.views.main import ChangeList
from django.core.exceptions import PermissionDenied
from django.db import connection
from django.db.models import Count, QuerySet, Value
from django.db.models.functions import Concat
from django.db.models.signals import post_init
from django.test.utils import CaptureQueriesContext
from django.urls import include, path
from django.utils.dateparse import parse_duration
from rest_framework import exceptions, pagination, routers, serializers, viewsets
from rest_framework.response import Response

from mcp_tools import Registry
from mcp_tools.drf import register_model, register_viewset
from mcp_tools.sources import tables
from tests.modeladmin.conftest import MOMENT
from tests.modeladmin.library.models import Author, Book, Copy, Shelf, Terminal

ZONE = ZoneInfo("Europe/Lisbon")
KEY = "live-4f9a1c77e2b8"


@pytest.fixture(autouse=True)
def books(rows, monkeypatch):
    monkeypatch.setattr(tables, "CHUNK", 4)
    dice = random.Random(25)
    for book in Book.objects.order_by("pk"):
        book.pk, book.name = book.pk + 100, dice.choice(["=1+1", "Ünï 'x'", "007", "1.10"])
        book.author_id, book.stars = dice.choice([101, 102, 103]), dice.choice([None, 0, 5])
        book.price = Decimal(dice.randrange(10_000)) / 100
        book.bought_at = MOMENT + datetime.timedelta(seconds=dice.random() * 10**8)
        book.loan_period = datetime.timedelta(hours=dice.randrange(99))
        book.details = dice.choice([None, {"id": 1, "name": "x"}, {"token": KEY}, [1, "a"]])
        book.pin = dice.choice(["", "90210471"])
        book.notes = dice.choice(["", f"The pin is {book.pin}", f"password: {KEY}"])
        book.save(force_insert=True)
        book.shelves.set(dice.sample(list(Shelf.objects.order_by("pk")), dice.randrange(3)))
        for number in range(dice.randrange(3)):
            Copy.objects.create(pk=book.pk * 10 + number, book=book, name=f"Copy {number}")


@pytest.fixture
def stock_site(settings):
    """With no middleware of its own, which would have each row's page opened."""
    settings.MIDDLEWARE = [each for each in settings.MIDDLEWARE if each.startswith("django.")]


def select(client, sql, **more):
    result = client.value("query_data", sql=sql, **more)
    return [dict(zip(result["columns"], row, strict=True)) for row in result["rows"]]


def by_paging(client, lister, viewer):
    found, arguments = [], {}
    while arguments is not None:
        page = client.value(lister, **arguments)
        found, arguments = found + page["results"], page["next"]
    views = (viewer and client.call_tool(viewer, id=row["id"]) for row in found)
    return [
        {**(view.structured_content if view and not view.is_error else {}), **row}
        for row, view in zip(found, views, strict=True)
    ]


def cells_of(record, zone):
    """The manual's rules for making columns of a result."""
    cells = {}
    for key, value in record.items():
        if key == "details":
            cells[key] = None if value is None else json.dumps(value, separators=(",", ":"))
        elif isinstance(value, dict):
            cells |= {f"{key}_id": value["id"], key: value["name"]}
        elif key == "author" and isinstance(value, int):
            cells["author_id"] = value
        elif key == "author_name":
            cells["author"] = value
        elif value and key.endswith("_at"):
            moment = datetime.datetime.fromisoformat(value)
            cells[key] = str(moment.astimezone(zone).replace(tzinfo=None))
        elif value and key in ("price", "double"):
            cells[key] = float(value)
        elif value and key == "loan_period":
            cells[key] = parse_duration(value).total_seconds()
        elif not isinstance(value, list) and key != "admin_url":
            cells[key] = value
    return cells


def filled(rows):
    return sorted(
        ({k: v for k, v in r.items() if v is not None} for r in rows), key=lambda r: r["id"]
    )


def assert_parity(client, table, viewer, zone=ZONE):
    records = by_paging(client, f"list_{table}", viewer)
    expected = filled(cells_of(each, zone) for each in records)
    assert expected
    assert filled(select(client, f"SELECT * FROM {table}")) == expected
    # Stored columns alone are read in another way.
    names = [n for n in ("id", "price", "bought_at", "author_id") if any(n in r for r in expected)]
    part = filled({name: row.get(name) for name in names} for row in expected)
    assert filled(select(client, f"SELECT {', '.join(names)} FROM {table}")) == part
    if copies := [
        {**cells_of(each, zone), "book_id": record["id"]}
        for record in records
        for each in record.get("copies", ())
    ]:
        assert filled(select(client, f"SELECT * FROM {table}__copies")) == filled(copies)
    if shelves := {
        (record["id"], each["id"] if isinstance(each, dict) else each)
        for record in records
        for each in record.get("shelves", ())
    }:
        found = select(client, f"SELECT book_id, shelf_id FROM {table}__shelves")
        assert sorted(tuple(each.values()) for each in found) == sorted(shelves)


# Admins.


def test_a_user_gets_their_own_rows_and_clock(agent):
    assert_parity(agent("greta"), "library_book", "view_library_book", ZoneInfo("Europe/Berlin"))


class Copies(admin.TabularInline):
    model, extra, fields = Copy, 0, ["name"]


class Plain(admin.ModelAdmin):
    list_display = ["name", "double"]
    fields = ["author", "shelves", "price", "notes", "bought_at"]
    inlines, ordering, list_per_page = [Copies], ["pk"], 5

    def double(self, book):
        return book.price * 2


class Whole(Plain):
    fields = None


class RefusesRows(Plain):
    def has_view_or_change_permission(self, request, obj=None):
        return obj is None or obj.pk % 3 == 0


class FieldsByRow(Plain):
    def get_fields(self, request, obj=None):
        try:
            return ["price"] if obj.pk > 202 else ["author"]
        except Exception:
            return ["author"]

    def get_inlines(self, request, obj):
        return [Copies] if obj and obj.pk > 200 else []


class FieldsByAddress(Plain):
    def get_fields(self, request, obj=None):
        return ["author"] if "/20" in request.path else ["price"]


class MasksInItsForm(Plain):
    class form(forms.ModelForm):
        def __init__(self, *args, **kwargs):
            super().__init__(*args, **kwargs)
            if self.instance.pk and self.instance.pk > 200:
                self.initial["price"] = 0


class InlineByParent(Plain):
    class Some(Copies):
        def has_view_permission(self, request, obj=None):
            return obj is None or obj.pk < 200

        has_change_permission = has_view_permission

    inlines = [Some]


class MasksItsPages(Plain):
    class Masking(ChangeList):
        def get_results(self, request):
            super().get_results(request)
            self.result_list = [book for book in self.result_list if book.pk != 203]
            for book in self.result_list:
                book.name = book.name[:1]

    def get_changelist(self, request, **kwargs):
        return self.Masking


class MasksInItsView(Plain):
    def get_changelist_instance(self, request):
        changelist = super().get_changelist_instance(request)
        for book in changelist.result_list:
            book.name = "Hidden" if book.pk > 200 else book.name
        return changelist


class ColumnsByPage(Plain):
    fields, inlines, list_per_page = ["name"], [], 3

    def get_list_display(self, request):
        return ["name"] if request.GET.get("p") == "2" else ["name", "price"]


class FiltersByPage(ColumnsByPage):
    class Later(admin.SimpleListFilter):
        title = parameter_name = "later"

        def lookups(self, request, model_admin):
            self.is_later = "p" in request.GET
            return [("any", "Any")]

        def queryset(self, request, queryset):
            return queryset.exclude(pk=203) if self.is_later else queryset

    get_list_display = Plain.get_list_display
    list_filter = [Later]


class ComputesByPage(ColumnsByPage):
    def get_list_display(self, request):
        self.request = request
        return ["name", "double"]

    def double(self, book):
        return None if self.request.GET.get("p") else book.price * 2


class ComputesSomeByPage(ComputesByPage):
    fields, inlines = ["price"], [Copies]

    def double(self, book):
        return super().double(book) if book.pk > 200 else book.price * 2


class ListsByPage(ColumnsByPage):
    class Shrinking(ChangeList):
        def get_queryset(self, request, exclude_parameters=None):
            rows = super().get_queryset(request, exclude_parameters)
            return rows.exclude(pk=203) if self.page_num > 1 else rows

    get_list_display = Plain.get_list_display

    def get_changelist(self, request, **kwargs):
        return self.Shrinking


class HidesAMiddlePage(ColumnsByPage):
    get_list_display = Plain.get_list_display

    def changelist_view(self, request, extra_context=None):
        response = super().changelist_view(request, extra_context)
        for book in response.context_data["cl"].result_list:
            book.name = "Hidden" if request.GET.get("p") == "2" else book.name
        return response


class CapsItsPages(Plain):
    def get_paginator(self, *args, **kwargs):
        paginator = super().get_paginator(*args, **kwargs)
        paginator.count = 6
        return paginator


class CountsItsCopies(Plain):
    list_display = ["name", "price", "bought_at", "author"]

    def get_queryset(self, request):
        return super().get_queryset(request).annotate(Count("copies"))


class ListsMoreThanItViews(Plain):
    class Everything(ChangeList):
        def get_queryset(self, request, exclude_parameters=None):
            super().get_queryset(request, exclude_parameters)
            return Book.objects.annotate(n=Count("copies")).distinct().order_by("pk")

    def get_changelist(self, request, **kwargs):
        return self.Everything

    def get_queryset(self, request):
        return super().get_queryset(request).filter(pk__lt=203)


@pytest.mark.parametrize(
    "kind",
    [
        Whole,
        RefusesRows,
        FieldsByRow,
        FieldsByAddress,
        MasksInItsForm,
        InlineByParent,
        MasksItsPages,
        MasksInItsView,
        ColumnsByPage,
        FiltersByPage,
        ComputesByPage,
        ComputesSomeByPage,
        ListsByPage,
        HidesAMiddlePage,
        CapsItsPages,
        CountsItsCopies,
        ListsMoreThanItViews,
    ],
)
def test_an_admins_table_is_what_its_pages_show(serve, kind, stock_site):
    assert_parity(serve({Book: kind}), "library_book", "view_library_book")


def test_what_a_receiver_masks_stays_masked(serve, stock_site):
    def mask(instance, **kwargs):
        instance.price = Decimal(0)

    post_init.connect(mask, Book)
    try:
        assert select(serve({Book: Plain}), "SELECT max(price) p FROM library_book") == [{"p": 0}]
    finally:
        post_init.disconnect(mask, Book)


def test_hidden_cells_are_counted(serve, stock_site):
    client = serve({Book: RefusesRows})
    result = client.value("query_data", sql="SELECT count(price) FROM library_book")
    assert (result["rows"], result["hidden"]) == ([[3]], {"library_book.price": 5})
    result = client.value("query_data", sql="SELECT count(*) FROM library_book__copies")
    assert "hidden from you on 5 rows" in result["notice"]
    assert "no column 'slug'" in client.failure("query_data", sql="SELECT slug FROM library_book")


def test_a_plain_admins_rows_are_not_viewed_one_by_one(serve, stock_site):
    client, sql = serve({Book: Plain}), "SELECT * FROM library_book, library_book__copies LIMIT 1"
    Book.objects.bulk_create(Book(name="More", author_id=101) for _ in range(3))
    with CaptureQueriesContext(connection) as queries:
        client.value("query_data", sql=sql)
    assert (
        sum(
            "LIMIT 21" in each["sql"] and '"library_book"."id" =' in each["sql"] for each in queries
        )
        == 1
    )


def test_a_query_counts_a_list_no_more_often_than_a_page_does(serve, stock_site):
    client = serve({Book: Plain})

    def counts(tool, **arguments):
        with CaptureQueriesContext(connection) as queries:
            client.value(tool, **arguments)
        return sum("COUNT(*)" in each["sql"] and "library_book" in each["sql"] for each in queries)

    assert counts("query_data", sql="SELECT name FROM library_book") == counts("list_library_book")


def test_a_queryset_with_its_own_values_list_gives_what_its_rows_have(serve, stock_site):
    class Reordering(QuerySet):
        """It selects the columns in another order, as django-modeltranslation does."""

        def values_list(self, *names):
            return super().values_list(*reversed(names))

    class Own(Plain):
        def get_queryset(self, request):
            return Reordering(Book)

    assert_parity(serve({Book: Own}), "library_book", "view_library_book")


def test_an_admin_that_shows_only_its_first_page_gives_no_more(serve):
    class Preview(Plain):
        list_per_page = 3

        def changelist_view(self, request, extra_context=None):
            if request.GET.get("p", "1") != "1":
                raise PermissionDenied
            return super().changelist_view(request, extra_context)

    assert serve({Book: Preview}).failure("query_data", sql="SELECT name FROM library_book")


def test_a_computed_column_is_worked_out_only_if_it_is_named(serve):
    seen = set()

    class Counting(Plain):
        def double(self, book):
            seen.add(book.pk)

    client = serve({Book: Counting})
    client.value("query_data", sql="SELECT name, price FROM library_book")
    assert len(seen) == 3  # For its type.
    client.value("query_data", sql="SELECT double FROM library_book")
    assert len(seen) == 8


def test_a_secret_is_masked_before_the_sql_sees_it(serve, stock_site):
    Terminal.objects.create(name=f"Till {KEY}", author_id=101, api_key=KEY, options={"jwt": "abcd"})
    client = serve({Terminal: admin.ModelAdmin})
    for column in ("name", "api_key", "options", "__str__"):
        where = f"{column} LIKE '%4f9a%' OR {column} LIKE '%abcd%'"
        assert select(client, f"SELECT id FROM library_terminal WHERE {where}") == []


def test_a_hash_in_a_stored_column_is_masked(serve, stock_site):
    Author.objects.filter(pk=102).update(name="md5$salt$4f9a")
    Author.objects.filter(pk=103).update(name="$5 or $6")
    sql = "SELECT name FROM library_author WHERE id IN (102, 103) ORDER BY id"
    found = select(serve({Author: admin.ModelAdmin}), sql)
    assert found == [{"name": "********"}, {"name": "$5 or $6"}]


def test_text_is_masked_by_the_secrets_of_its_inlines(serve, stock_site):
    class Authors(admin.ModelAdmin):
        list_display = ["id"]
        inlines = [type("Terminals", (admin.TabularInline,), {"model": Terminal})]

    Author.objects.filter(pk=103).update(name=f"Has {KEY}")
    Terminal.objects.create(author_id=103, api_key=KEY)
    found = select(serve({Author: Authors}), "SELECT name FROM library_author WHERE id = 103")
    assert found == [{"name": "Has ********"}]


def test_text_is_masked_by_a_column_that_only_the_admin_names_as_a_secret(serve, stock_site):
    class Shelves(admin.ModelAdmin):
        list_display = ["id", "name", "access_token"]

        def access_token(self, shelf):
            return KEY

    Shelf.objects.filter(pk=Shelf.objects.earliest("pk").pk).update(name=f"Has {KEY}")
    client = serve({Shelf: Shelves})
    assert KEY not in str(client.value("list_library_shelf"))
    sql = "SELECT name FROM library_shelf WHERE name LIKE 'Has %'"
    assert select(client, sql) == [{"name": "Has ********"}]


def guarding(get_response):
    """Its rules are about one row, which is on no first page."""

    def middleware(request):
        if "/203/" in request.path:
            raise PermissionDenied
        response = get_response(request)
        response.content = response.content.replace(b"Late", b"****")
        return response

    return middleware


def test_a_row_that_middleware_refuses_gives_only_what_the_list_shows(serve, settings):
    settings.MIDDLEWARE = [*settings.MIDDLEWARE, f"{__name__}.guarding"]
    Copy.objects.create(book_id=203, name="Rare")
    client = serve({Book: Plain})
    assert_parity(client, "library_book", "view_library_book")
    assert select(client, "SELECT id FROM library_book WHERE price IS NULL") == [{"id": 203}]
    assert select(client, "SELECT id FROM library_book__copies WHERE book_id = 203") == []


def is_barred(request):
    return "/203/" in request.path or request.GET.get("p") == "2"


def barring(view):
    @wraps(view)
    def barred(request, *args, **kwargs):
        if is_barred(request):
            raise PermissionDenied
        return view(request, *args, **kwargs)

    return barred


class BarsInItsWrapper(AdminSite):
    def admin_view(self, view, cacheable=False):
        return barring(super().admin_view(view, cacheable))


class BarsByPermission(AdminSite):
    def has_permission(self, request):
        return not is_barred(request)


@pytest.mark.parametrize("site_class", [AdminSite, BarsInItsWrapper, BarsByPermission])
def test_a_page_that_is_barred_on_the_way_to_its_view_gives_nothing(serve, stock_site, site_class):
    class Barred(Plain):
        list_per_page = 100

        def get_urls(self):
            patterns = super().get_urls()
            for pattern in patterns if site_class is AdminSite else ():
                pattern.callback = barring(pattern.callback)
            return patterns

    client = serve({Book: Barred})
    assert select(client, "SELECT id FROM library_book WHERE price IS NULL") == [{"id": 203}]
    Barred.list_per_page = 3
    assert client.call_tool("query_data", sql="SELECT name FROM library_book").is_error


def narrowing(get_response):
    """It lets every page open, and has one row's show less."""

    def middleware(request):
        request.is_brief = "/203/" in request.path
        return get_response(request)

    return middleware


def test_a_page_that_middleware_narrows_gives_no_more(serve, settings):
    class Narrowed(Plain):
        def get_fields(self, request, obj=None):
            return ["author"] if getattr(request, "is_brief", False) else self.fields

        def get_inlines(self, request, obj):
            return [] if getattr(request, "is_brief", False) else self.inlines

    settings.MIDDLEWARE = [*settings.MIDDLEWARE, f"{__name__}.narrowing"]
    Copy.objects.create(book_id=203, name="Rare")
    client = serve({Book: Narrowed})
    assert select(client, "SELECT id FROM library_book WHERE price IS NULL") == [{"id": 203}]
    assert select(client, "SELECT id FROM library_book__copies WHERE book_id = 203") == []


PAGE_RULES = {
    "key": lambda request: request.GET.get("p") == "2",
    "items": lambda request: ("p", "2") in request.GET.items(),
    "path": lambda request: request.get_full_path().endswith("p=2"),
    "text": lambda request: request.META.get("QUERY_STRING") == "p=2",
    "other": lambda request: "brief" in request.GET,
}


def narrowing_a_list(get_response):
    def middleware(request):
        request.is_brief = PAGE_RULES[django_settings.PAGE_RULE](request)
        return get_response(request)

    return middleware


@pytest.mark.parametrize("rule", PAGE_RULES)
def test_a_list_is_paged_only_if_middleware_can_tell_its_pages_apart(serve, settings, rule):
    opened = set()

    class Narrowed(Plain):
        list_per_page = 3

        def get_actions(self, request):
            opened.add(request.META["QUERY_STRING"])
            return {}

        def get_list_display(self, request):
            return ["name"] if getattr(request, "is_brief", False) else ["name", "stars", "state"]

    settings.MIDDLEWARE = [*settings.MIDDLEWARE, f"{__name__}.narrowing_a_list"]
    settings.PAGE_RULE = rule
    found = select(serve({Book: Narrowed}), "SELECT count(state) n FROM library_book")
    assert (found, "p=2" in opened) == (
        ([{"n": 8}], False) if rule == "other" else ([{"n": 5}], True)
    )


def redacting(call_next):
    def middleware(call):
        result = call_next(call)
        if call.tool == "list_library_book":
            result.content[0].text = result.content[0].text.replace("Atlas", "A")
        return result

    return middleware


def test_call_middleware_sees_each_page(serve, configure):
    configure(CALL_MIDDLEWARE=[f"{__name__}.redacting"])
    found = select(serve({Book: Plain}), "SELECT name, price FROM library_book WHERE id = 101")
    assert found == [{"name": "A", "price": 4}]


# APIs and registered models.


class CopyOut(serializers.ModelSerializer):
    class Meta:
        model, fields = Copy, ["id", "name"]


class BookOut(serializers.ModelSerializer):
    copies = CopyOut(many=True)
    double = serializers.SerializerMethodField()

    class Meta:
        model = Book
        fields = ["id", "name", "author", "price", "bought_at", "notes", "pin", "details"]
        fields += ["shelves", "copies", "double"]

    def get_double(self, book):
        return book.price * 2 if book.branch == self.context["request"].user.team else None


class Books(viewsets.ReadOnlyModelViewSet):
    class pagination_class(pagination.PageNumberPagination):
        page_size = 3

    queryset, serializer_class = Book.objects.order_by("pk"), BookOut


class HidesByRow(Books):
    class serializer_class(BookOut):
        def to_representation(self, book):
            data = super().to_representation(book)
            if book.pk > 200:
                del data["price"]
                data["name"] = "Hidden"
            return data


class HidesByPage(Books):
    def list(self, request):
        response = super().list(request)
        for row in response.data["results"]:
            row["price"] = "0.00" if row["id"] > 200 else row["price"]
        return response


class HidesInItsPaginator(Books):
    class pagination_class(Books.pagination_class):
        def get_paginated_response(self, data):
            return super().get_paginated_response([row for row in data if row["id"] != 203])


class ShowsMoreOfSome(Books):
    def get_serializer_class(self):
        return BookOut if self.action == "retrieve" else type("Brief", (CopyOut,), {})

    def check_object_permissions(self, request, book):
        if book.pk % 2 == 0:
            raise exceptions.PermissionDenied


class HidesByItsFirstRow(Books):
    class serializer_class(BookOut):
        def get_fields(self):
            fields = super().get_fields()
            if self.parent and self.parent.instance and self.parent.instance[0].pk > 200:
                del fields["price"]
            return fields


class HidesSomeByPage(Books):
    class serializer_class(BookOut):
        def get_double(self, book):
            is_later = book.pk > 202 and "page" in self.context["request"].query_params
            return None if is_later else book.price * 2


class ShowsOnlyTheYear(Books):
    class serializer_class(BookOut):
        bought_at = serializers.DateTimeField(format="%Y-01-01T00:00:00Z")


@pytest.fixture
def api(agent, settings, stock_site):
    def api(viewset, patterns=None):
        router, registry = routers.SimpleRouter(), Registry("api")
        router.register("books", viewset, "book")
        settings.ROOT_URLCONF = urls = types.ModuleType("urls")
        urls.urlpatterns = [path("api/", include(patterns or router.urls))]
        register_viewset(viewset, "book", registry=registry)
        return agent("clerk", registry=registry)

    return api


@pytest.mark.parametrize(
    "viewset",
    [
        Books,
        HidesByRow,
        HidesByPage,
        HidesInItsPaginator,
        ShowsMoreOfSome,
        HidesSomeByPage,
        ShowsOnlyTheYear,
    ],
)
def test_an_apis_table_is_what_its_pages_show(api, viewset):
    assert_parity(api(viewset), "book", "retrieve_book")


def test_the_outline_knows_fields_of_the_sites_own(api):
    class Labelled(serializers.Field):
        def to_representation(self, code):
            return {"value": code, "label": code.title()}

    class Own(Books):
        class serializer_class(serializers.ModelSerializer):
            state, extra = Labelled(), serializers.SerializerMethodField()
            twin = CopyOut(read_only=True, allow_null=True)

            class Meta:
                model, fields = Book, ["id", "state", "extra", "twin"]

            def get_extra(self, book):
                return {"pages": 3}

    assert api(Own).value("describe_data")["tables"]["book"] == {
        "id": "integer",
        "state": "text: 'in' On the shelf, 'out' Out",
        "state__label": "text",
        "extra": "json",
        "twin_id": "integer",
        "twin": "text",  # Though no row has one.
    }


def test_middleware_rewrites_every_page(api, settings):
    settings.MIDDLEWARE = [*settings.MIDDLEWARE, f"{__name__}.guarding"]
    Book.objects.filter(pk=204).update(name="Late")
    assert select(api(Books), "SELECT name FROM book WHERE id = 204") == [{"name": "****"}]


def test_a_decorator_in_the_urlconf_rewrites_every_page(api):
    def redacted(view):
        @functools.wraps(view)
        def wrapper(request):
            response = view(request).render()
            response.content = response.content.replace(b"Late", b"****")
            return response

        return wrapper

    Book.objects.filter(pk=204).update(name="Late")
    client = api(Books, [path("books/", redacted(Books.as_view({"get": "list"})))])
    assert select(client, "SELECT name FROM book WHERE id = 204") == [{"name": "****"}]


def test_text_is_masked_by_a_field_that_only_the_serializer_names_as_a_secret(api):
    class Shares(Books):
        class serializer_class(serializers.ModelSerializer):
            access_token, link = serializers.CharField(source="name"), serializers.CharField()

            class Meta:
                model, fields = Book, ["id", "access_token", "link"]

        queryset = Books.queryset.annotate(link=Concat(Value("/shared/"), "name"))

    Book.objects.update(name=KEY)
    client = api(Shares)
    assert client.value("list_book")["results"][0]["link"] == "/shared/********"
    assert select(client, "SELECT DISTINCT link FROM book") == [{"link": "/shared/********"}]


def test_a_retrieve_that_middleware_narrows_gives_no_more(api, settings):
    class Narrowed(Books):
        def get_serializer_class(self):
            is_brief = self.action == "list" or getattr(self.request, "is_brief", False)
            return type("Brief", (CopyOut,), {}) if is_brief else BookOut

    settings.MIDDLEWARE = [*settings.MIDDLEWARE, f"{__name__}.narrowing"]
    assert select(api(Narrowed), "SELECT id FROM book WHERE price IS NULL") == [{"id": 203}]


def test_a_page_has_the_fields_that_its_own_rows_give_it(api):
    assert len(select(api(HidesByItsFirstRow), "SELECT id FROM book WHERE price IS NULL")) == 2


def test_a_user_who_is_kept_to_the_first_page_gets_no_more(api):
    class Preview(Books):
        def check_permissions(self, request):
            if request.query_params.get("page", "1") != "1":
                raise exceptions.PermissionDenied("Subscribe for more.")

    assert "Subscribe" in api(Preview).failure("query_data", sql="SELECT name FROM book")


def test_a_list_whose_pages_cannot_be_followed_is_refused(api):
    class Cut(Books):
        def list(self, request):
            return Response(self.get_serializer(self.get_queryset()[:3], many=True).data)

    assert "cannot be followed" in api(Cut).failure("query_data", sql="SELECT id FROM book")


def test_a_list_with_no_queryset_is_no_table(api):
    class Names(viewsets.ViewSet):
        def list(self, request):
            return Response([{"id": 1}])

    assert "query_data" not in api(Names).tools()


def test_a_models_table_withholds_the_names_that_its_list_does(agent):
    registry, fields = Registry("models"), ["name", "author", "price", "notes", "pin", "bought_at"]
    register_model(Book, fields, page_size=3, registry=registry)
    active = Author.objects.filter(pk=101)
    register_model(Author, ["name"], queryset=lambda ctx: active, registry=registry)
    client = agent("reader", registry=registry)
    assert_parity(client, "book", None)
    assert {row["author"] for row in select(client, "SELECT author FROM book")} == {"Ann Lee", None}
