import datetime
import types
import uuid

import pytest
from django.apps import apps
from django.contrib.admin import AdminSite
from django.contrib.admin.sites import all_sites
from django.contrib.auth.management import create_permissions
from django.contrib.auth.models import Permission
from django.contrib.contenttypes.models import ContentType
from django.core.management import call_command
from django.db import connection, transaction
from django.test import modify_settings, override_settings
from django.urls import path

from mcp_tools import Registry
from mcp_tools.modeladmin import register_admin
from mcp_tools.testing import MCPClient
from tests.modeladmin.library.admin import desk, site
from tests.modeladmin.library.models import Author, Book, Copy, Loan, Patron, Remark, Shelf
from tests.site.desk.models import Member
from tests.support.http import text_of

MOMENT = datetime.datetime(2026, 7, 1, 9, 30, tzinfo=datetime.UTC)
LOAN = uuid.UUID(int=1)


class Agent(MCPClient):
    def value(self, name, /, **arguments):
        result = self.call_tool(name, arguments)
        assert not result.is_error, text_of(result)
        return result.structured_content

    def failure(self, name, /, **arguments):
        result = self.call_tool(name, arguments)
        assert result.is_error, text_of(result)
        return text_of(result)

    def names(self, **arguments):
        return [row["name"] for row in self.value("list_library_book", **arguments)["results"]]

    def tools(self):
        return {tool.name: tool for tool in self.list_tools()}


@pytest.fixture(scope="package")
def library(django_db_setup, django_db_blocker):
    """The app, with its tables, admin sites, URLs and middleware."""
    with (
        modify_settings(
            INSTALLED_APPS={"append": "tests.modeladmin.library"},
            MIDDLEWARE={"append": "tests.modeladmin.library.middleware.branches"},
        ),
        override_settings(ROOT_URLCONF="tests.modeladmin.urls"),
    ):
        apps.clear_cache()  # Or other models would not know of the relations that lead to them.
        app = apps.get_app_config("library")
        models = [model for model in app.get_models() if not model._meta.proxy]
        with django_db_blocker.unblock(), connection.schema_editor() as editor:
            for model in models:
                editor.create_model(model)
        all_sites.update([site, desk])
        yield app
        all_sites.difference_update([site, desk])
        with django_db_blocker.unblock(), connection.schema_editor() as editor:
            for model in reversed(models):
                editor.delete_model(model)


@pytest.fixture(scope="package")
def registry(library):
    registry = Registry("library")
    register_admin(site, writes=True, registry=registry)
    register_admin(desk, writes=True, registry=registry)
    return registry


@pytest.fixture(scope="module")
def _filled(library, django_db_blocker):
    with django_db_blocker.unblock(), transaction.atomic():
        fill_library()
    yield
    with django_db_blocker.unblock():
        call_command("flush", interactive=False, verbosity=0)


@pytest.fixture(autouse=True)
def rows(_filled, db):
    """A file's tests share their rows, as each test's changes are rolled back."""
    if not Book.objects.exists():  # A test with real transactions has emptied the tables.
        fill_library()
    yield
    ContentType.objects.clear_cache()


def fill_library():
    create_permissions(apps.get_app_config("library"), verbosity=0)
    permissions = Permission.objects.filter(content_type__app_label="library")
    for pk, (name, branch, codenames) in enumerate(
        [
            ("boss", "", "^$"),
            ("clerk", "north", "^(add|change|delete)_(book|copy|loan|remark)$"),
            ("reader", "north", "^view_"),
            ("porter", "north", "^add_(book|shelf)$"),
            ("greta", "berlin", "^change_book$|^view_copy$"),
            ("visitor", "north", "."),
        ],
        101,
    ):
        Patron.objects.create_user(name, pk=pk, password=name, date_joined=MOMENT)
        user = Member.objects.create(
            email=name, team=branch, is_staff=name != "visitor", is_superuser=name == "boss"
        )
        user.user_permissions.set(permissions.filter(codename__regex=codenames))
    for pk, name in enumerate(["Ann Lee", "Ann Roe", "Old Tom"], 101):
        Author.objects.create(pk=pk, name=name, is_retired=name == "Old Tom")
    Shelf.objects.bulk_create([Shelf(code="a/1_ ?", name="Attic"), Shelf(code="b", name="Barn")])
    books = [("Atlas", "north"), ("Bestiary", "north"), ("Codex", "north"), ("Diary", "berlin")]
    for pk, (name, branch) in enumerate(books, 101):
        Book.objects.create(
            pk=pk, name=name, slug=name.lower(), branch=branch, author_id=101 + pk % 2,
            price=(pk - 100) * 4, is_new=name == "Atlas", listed_at=MOMENT,
        )  # fmt: skip
    Copy.objects.create(pk=101, book_id=101, name="First", is_worn=True)
    Copy.objects.create(pk=104, book_id=104, name="Erste")
    Remark.objects.create(pk=101, subject=Book.objects.get(pk=101), name="Heavy")
    Loan.objects.create(pk=LOAN, name="Spring", book_id=102, clerk_id=102)


@pytest.fixture
def agent(registry):
    return lambda name, **options: Agent(
        Member.objects.get(email=name), **{"registry": registry, **options}
    )


@pytest.fixture
def boss(agent):
    return agent("boss")


@pytest.fixture
def clerk(agent):
    return agent("clerk")


@pytest.fixture
def site_class():
    return AdminSite


@pytest.fixture
def serve(agent, settings, site_class):
    """The boss, on a site that has only the given admins."""
    site = site_class(name="unusual")

    def serve(admins, options=None, listing="all", **client_options):
        for model, kind in admins.items():
            site.register([model], kind)
        settings.ROOT_URLCONF = urls = types.ModuleType("urls")
        urls.urlpatterns = [path("unusual/", site.urls)]
        registry = Registry("unusual", listing=listing)
        register_admin(site, writes=True, options=options, registry=registry)
        return agent("boss", registry=registry, **client_options)

    yield serve
    all_sites.discard(site)
