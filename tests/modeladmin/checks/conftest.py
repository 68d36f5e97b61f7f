"""test_site.py runs these checks on tests.modeladmin.settings."""

import datetime
import uuid

import pytest
from django.contrib.auth.models import Permission, User
from django.core.cache import cache

from mcp_tools import Registry
from mcp_tools.calls import catalog
from mcp_tools.modeladmin import register_admin
from mcp_tools.testing import MCPClient
from tests.modeladmin.library.admin import desk
from tests.modeladmin.library.models import Author, Book, Copy, Loan, Remark, Shelf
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


@pytest.fixture(scope="session")
def registry():
    registry = Registry("library")
    register_admin(writes=True, registry=registry)
    register_admin(desk, writes=True, registry=registry)
    return registry


@pytest.fixture(autouse=True)
def fresh_start(db):
    cache.clear()
    catalog.invalidate()


@pytest.fixture(scope="session")
def django_db_setup(django_db_setup, django_db_blocker):
    with django_db_blocker.unblock():
        fill_library()


def fill_library():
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
        user = User.objects.create_user(
            name, pk=pk, password=name, last_name=branch, date_joined=MOMENT,
            is_staff=name != "visitor", is_superuser=name == "boss",
        )  # fmt: skip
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
        User.objects.get(username=name), **{"registry": registry, **options}
    )


@pytest.fixture
def boss(agent):
    return agent("boss")


@pytest.fixture
def clerk(agent):
    return agent("clerk")
