"""For each user, a tool and a browser get the same rows and refusals, and leave the same data."""

from urllib import parse

import pytest
from django.apps import apps
from django.contrib.admin.models import LogEntry
from django.contrib.admin.utils import quote, unquote
from django.db import connection, transaction
from django.urls import reverse

from mcp_tools.testing import MCPError
from tests.modeladmin.browser import Browser
from tests.modeladmin.conftest import LOAN

REMARKS = "library-remark-content_type-object_id"
# For each site and model: the rows to try, and arguments beside what a person would type for them.
MODELS = {
    ("admin", "library_book"): {
        "ids": [101, 103, 104],
        "add": [
            (
                {
                    "name": "Epic",
                    "author": 101,
                    "listed_at": "2026-01-02T03:04:05",
                    "shelves": ["b"],
                },
                {
                    "name": "Epic",
                    "slug": "epic",
                    "author": 101,
                    "shelves": ["b"],
                    "listed_at_0": "2026-01-02",
                    "listed_at_1": "03:04:05",
                },
            ),
            ({"name": "Epic", "author": 103}, {"name": "Epic", "slug": "epic", "author": 103}),
        ],
        "change": [
            ({"stars": 4, "is_signed": False}, {"stars": 4, "is_signed": "false"}),
        ],
        "change_first": [
            ({"state": "out"}, {"state": "out"}),
            ({"branch": "south"}, {"branch": "south"}),
            ({"copies": [{"id": 101, "name": "Only"}]}, {"copies-0-name": "Only"}),
            ({"copies": [{"id": 101, "delete": True}]}, {"copies-0-DELETE": "on"}),
            ({"copies": [{"name": "Second"}]}, {"copies-1-name": "Second"}),
            ({REMARKS: [{"name": "Big"}]}, {f"{REMARKS}-1-name": "Big"}),
        ],
        "actions": [
            ("lend", [101, 102], {}),
            ("export", [102], {}),
            ("delete_selected", [101], {}),
            ("delete_selected", [101, 102], {}),
        ],
    },
    ("admin", "library_newbook"): {
        "ids": [101, 102, 999],
        "change": [({"name": "Almanac"}, {"name": "Almanac"})],
    },
    ("admin", "library_shelf"): {
        "ids": ["a/1_ ?"],
        "add": [({"code": "c/_2", "name": "Cellar"},) * 2, ({"code": "b", "name": "Twin"},) * 2],
        "change": [({"name": "Loft"},) * 2],
        "actions": [("rename", ["a/1_ ?"], {"suffix": "new"})],
    },
    ("admin", "library_loan"): {
        "ids": [str(LOAN)],
        "add": [({"name": "Autumn", "book": 101, "clerk": 102},) * 2],
        "change": [({"book": 103},) * 2],
    },
    ("admin", "library_patron"): {
        "ids": [103],
        "add": [
            ({"username": "new", "password1": "long enough", "password2": "long enough"},) * 2,
            ({"username": "new", "password1": "long enough", "password2": "another"},) * 2,
        ],
        "change": [({"first_name": "Rita"},) * 2],
    },
    ("desk", "library_book"): {"ids": [104], "change": [({"state": "out"},) * 2]},
    ("desk", "library_author"): {"ids": [101, 103], "add": [({"name": "Zoe"},) * 2]},
}
BOOKS = [("admin", "library_book"), ("desk", "library_book")]
WRITES = {  # Where something succeeds, if only an export.
    "boss": list(MODELS),
    "clerk": [*BOOKS, ("admin", "library_loan")],
    "reader": [("admin", "library_book")],
    "porter": [("admin", "library_book"), ("admin", "library_shelf")],
    "greta": BOOKS,
    "visitor": [],
}


def rows_in(model):
    """By plain SQL, as the ORM would take a quarter of these tests' time."""
    with connection.cursor() as cursor:
        cursor.execute(f"SELECT * FROM {model._meta.db_table}")
        names = [column[0] for column in cursor.description]
        return [dict(zip(names, row, strict=True)) for row in cursor.fetchall()]


def state():
    """Less what differs from one run to the next: new keys, salts and the time."""
    rows = []
    models = apps.get_app_config("library").get_models(include_auto_created=True)
    for model in (each for each in models if not each._meta.proxy):
        for row in rows_in(model):
            varying = ("id", "last_login", "date_joined", "password", "book_id", "object_id")
            is_old = row.get("id") in (*range(101, 107), LOAN, LOAN.hex)
            kept = {
                k: v for k, v in row.items() if k not in varying or (is_old and k != "last_login")
            }
            rows.append(repr((model.__name__, kept)))
    log = ("user_id", "content_type_id", "object_repr", "action_flag", "change_message")
    return sorted(rows), sorted([row[name] for name in log] for row in rows_in(LogEntry))


def outcome(work):
    with transaction.atomic():
        result = work(), state()
        transaction.set_rollback(True)
    return result


@pytest.mark.parametrize("username", WRITES)
@pytest.mark.parametrize(("site", "model"), MODELS)
def test_a_tool_does_what_the_browser_does(site, model, username, agent):
    case, client = MODELS[site, model], agent(username)
    browser, verdicts = Browser(client.user), []
    suffix = f"desk_{model}" if (site, model) == ("desk", "library_book") else model

    def url(page, *ids):
        return reverse(f"{site}:{model}_{page}", args=[quote(each) for each in ids])

    def call(verb, **arguments):
        try:
            result = client.call_tool(f"{verb}_{suffix}", arguments)
        except MCPError:
            return None
        return None if result.is_error else result

    def compare(verb, arguments, by_hand):
        ours = outcome(lambda: call(verb, **arguments) and True)
        assert ours == outcome(by_hand), (verb, arguments)
        verdicts.append(ours[0])

    listed, links = call("list"), browser.list(url("changelist"))
    ours = listed and [str(row["id"]) for row in listed.structured_content["results"]]
    assert ours == (links and [unquote(parse.unquote(link)) for link in links])
    for arguments, typed in case.get("add", ()):
        compare("add", arguments, lambda typed=typed: browser.submit(url("add"), typed))
    for pk in case["ids"]:
        assert bool(call("view", id=pk)) == bool(browser.open(url("change", pk))), pk
        compare(
            "delete", {"id": pk}, lambda pk=pk: browser.submit(url("delete", pk), {"post": "yes"})
        )
        for arguments, typed in case.get("change", []) + (
            case.get("change_first", []) if pk == 101 else []
        ):
            compare(
                "change",
                {"id": pk, **arguments},
                lambda pk=pk, typed=typed: browser.submit(url("change", pk), typed),
            )
    for action, ids, typed in case.get("actions", ()):
        compare(
            action,
            {"ids": ids, **typed},
            lambda a=action, i=ids, t=typed: browser.act(url("changelist"), a, i, t),
        )
    # Or the two might agree only in that neither works.
    assert any(verdicts) == ((site, model) in WRITES[username])
