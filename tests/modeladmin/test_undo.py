"""Who may undo what, and what an agent and staff are told of calls."""

import io
import types
from dataclasses import replace

import pytest
from django.contrib import admin
from django.contrib.admin.models import LogEntry
from django.contrib.admin.sites import all_sites
from django.contrib.auth.models import Permission
from django.core.management import CommandError, call_command
from django.urls import path, reverse

import mcp_tools.admin
from mcp_tools.models import AccessToken, ToolCall, ToolSetting
from mcp_tools.testing import MCPError
from tests.admin.conftest import url
from tests.modeladmin.library.admin import BookAdmin
from tests.modeladmin.library.models import Book, Copy
from tests.site.desk.models import Member

CHANGE = "change_library_book"


@pytest.fixture(autouse=True)
def _undoers(rows):
    ToolSetting.objects.create(registry="library", name="undo_call", enabled=True)
    for name in ("clerk", "porter", "reader"):
        grant(name, "undo_call", "view_toolcall")


@pytest.fixture
def browse(client):
    def browse(name):
        client.force_login(Member.objects.get(email=name))
        return client

    return browse


def grant(name, *codenames):
    permissions = Permission.objects.filter(codename__in=codenames)
    Member.objects.get(email=name).user_permissions.add(*permissions)


def latest():
    return ToolCall.objects.filter(outcome="ok").exclude(tool="recent_calls").latest("pk").pk


def price(pk=101):
    return Book.objects.get(pk=pk).price


def command(*arguments):
    try:
        call_command("mcp", *map(str, arguments), stdout=(output := io.StringIO()))
    except CommandError as error:
        return str(error)
    return output.getvalue()


def undo_as(name):
    return command("undo", latest(), "--user", name)


class TestAgents:
    def test_it_sees_its_own_calls_and_undoes_one(self, clerk, boss):
        clerk.value(CHANGE, id=101, price=9)
        boss.value(CHANGE, id=102, price=77)
        (call,) = clerk.value("recent_calls")["calls"]
        (row,) = call["changes"]
        assert (row["name"], row["fields"]["price"]) == ("Atlas", {"old": "4.00", "new": "9.00"})
        assert "no call with the id" in clerk.failure("undo_call", id=latest())
        assert "Mail and other effects" in clerk.value("undo_call", id=call["id"])["notice"]
        assert (price(), LogEntry.objects.count()) == (4, 2)
        assert "undone already" in clerk.failure("undo_call", id=call["id"])
        undoing, undone = clerk.value("recent_calls")["calls"]
        assert undone["undone"] and clerk.value("undo_call", id=undoing["id"]) and price() == 9
        assert len(clerk.value("recent_calls", tool=CHANGE)["calls"]) == 1
        assert clerk.value("recent_calls", since="2999-01-01T00:00:00") == {"calls": []}

    def test_older_calls_and_further_rows_are_not_silently_left_out(self, boss, monkeypatch):
        monkeypatch.setattr("mcp_tools.builtin.history.MAX_CALLS", 1)
        monkeypatch.setattr("mcp_tools.builtin.history.MAX_ROWS", 2)
        boss.value(CHANGE, id=101, price=9)
        boss.call_tool("lend_library_book", ids=[101, 102, 103])
        (call,) = (first := boss.value("recent_calls"))["calls"]
        assert "Updated 3 books" in call["notice"] and f"before={call['id']}" in first["notice"]
        assert boss.value("recent_calls", before=call["id"])["calls"][0]["tool"] == CHANGE

    def test_only_plain_writes_and_batches_of_them(self, boss, registry, monkeypatch):
        lend = {"name": "lend_library_book", "arguments": {"ids": [102]}}
        boss.value(
            "run_batch", name=CHANGE, rows=[{"id": 101, "price": 1}, {"id": 102, "price": 2}]
        )
        assert boss.value("undo_call", id=latest()) and (price(101), price(102)) == (4, 8)
        assert "run_batch #" in command("calls", "--tool", f"library:{CHANGE}")
        assert boss.value("recent_calls", tool=CHANGE)["calls"][0]["tool"] == "run_batch"
        assert "No calls" in command("calls", "--tool", "library:change_library")
        boss.value(
            "run_batch", calls=[{"name": CHANGE, "arguments": {"id": 101, "price": 1}}, lend]
        )
        assert "lend_library_book may have done more" in boss.failure("undo_call", id=latest())
        declared = replace(registry.tools[lend["name"]], undoable=True)
        monkeypatch.setitem(registry.tools, lend["name"], declared)
        assert boss.value("undo_call", id=latest()) and not Book.objects.filter(state="out")

    def test_the_key_of_an_undone_batch_does_not_claim_success(self, boss):
        batch = {"name": CHANGE, "rows": [{"id": 101, "price": 1}], "key": "k"}
        first = boss.value("run_batch", **batch)
        boss.value("undo_call", id=latest())
        assert "has been undone since" in boss.failure("run_batch", **batch) and price() == 4
        boss.value("undo_call", id=latest())
        assert boss.value("run_batch", **batch) == first and price() == 1

    def test_it_needs_the_permission_and_the_tool(self, agent, clerk):
        clerk.value(CHANGE, id=101, price=9)
        token, _ = AccessToken.objects.issue(clerk.user, tools=["library:add_library_shelf"])
        assert "no call with the id" in agent("clerk", auth=token).failure("undo_call", id=latest())
        ToolSetting.objects.create(registry="library", name=CHANGE, enabled=False)
        assert f"no longer use {CHANGE}" in clerk.failure("undo_call", id=latest())
        clerk.user.user_permissions.remove(Permission.objects.get(codename="undo_call"))
        with pytest.raises(MCPError, match="Unknown tool"):
            agent("clerk").call_tool("undo_call", id=latest())

    def test_each_reverse_step_needs_the_sites_permission(self, agent, clerk):
        (porter := agent("porter")).value("add_library_shelf", code="c", name="Cellar")
        assert "You may not delete it" in porter.failure("undo_call", id=latest())
        clerk.value(CHANGE, id=101, price=9, copies=[{"name": "Second"}])
        Book.objects.filter(pk=101).update(branch="berlin")
        refusal = clerk.failure("undo_call", id=latest())
        assert "Copy (hidden from you): You may not delete it." in refusal
        Book.objects.filter(pk=101).update(branch="north")
        assert clerk.value("undo_call", id=latest()) and Copy.objects.count() == 2
        clerk.value("delete_library_book", id=101)
        assert clerk.value("undo_call", id=latest()) and Copy.objects.filter(book=101)

    def test_a_field_that_the_rows_state_has_locked_stays(self, clerk, monkeypatch):
        def read_only(self, request, obj=None):
            return ["edited_by"] * bool(obj) + ["price"] * bool(obj and obj.state == "out")

        monkeypatch.setattr(BookAdmin, "get_readonly_fields", read_only)
        clerk.value(CHANGE, id=101, price=9)  # Which also sets edited_by.
        Book.objects.filter(pk=101).update(state="out")
        assert "You may not change it back" in clerk.failure("undo_call", id=latest())
        Book.objects.filter(pk=101).update(state=Book().state)
        assert clerk.value("undo_call", id=latest()) and price() == 4

    def test_what_needed_approval_needs_it_again(self, clerk, boss, agent):
        rule = ToolSetting.objects.create(registry="library", name=CHANGE, approval=True)
        call_id = clerk.value(CHANGE, id=101, price=9)["call_id"]
        assert clerk.value("recent_calls")["calls"][0]["call_id"] == call_id
        boss.approve(call_id), clerk.finish(call_id), rule.delete()
        assert "other than its own user" in undo_as("clerk")
        assert "needs the permission mcp_tools.approve_call" in undo_as("reader")
        waiting = clerk.value("undo_call", id=str(first := latest()))
        assert (waiting["status"], price()) == ("awaiting_approval", 9)
        assert '"9.00" → "4.00"' in command("pending")
        boss.approve(waiting["call_id"]), clerk.finish(waiting["call_id"])
        assert price() == 4 and ToolCall.objects.get(pk=first).reversals.get().by.approver == "boss"
        assert f"#{first} " in command("calls", "boss") and f"#{first} " in command(
            "calls", call_id
        )


class TestStaff:
    def test_someone_elses_call_takes_the_right_to_see_and_edit_it(self, boss):
        boss.value(CHANGE, id=101, price=9)
        assert "You may not change it back" in undo_as("reader")
        assert "Atlas" not in (hidden := undo_as("porter")) and "hidden from you" in hidden
        assert "needs the permission mcp_tools.undo_call" in undo_as("visitor")
        assert "Undone, as call #" in undo_as("clerk") and price() == 4
        boss.value(CHANGE, id=104, branch="north")  # Which is read-only to the clerk.
        assert "You may not change it back" in undo_as("clerk")

    def test_an_admin_that_refuses_a_superuser_refuses_their_undo(self, boss, monkeypatch):
        boss.value("add_library_book", name="Epic", slug="epic", author=101)
        monkeypatch.setattr(
            "django.contrib.admin.ModelAdmin.has_delete_permission", lambda *_: False
        )
        assert "You may not delete it" in undo_as("boss")

    def test_a_calls_page_previews_and_undoes(self, boss, browse):
        boss.value(CHANGE, id=101, price=9, author=101)
        page, undo = url("toolcall_change", latest()), url("toolcall_undo", latest())
        browser = browse("boss")
        shown = browser.get(page).text
        assert undo in shown and "Ann Roe (102)" in shown and "Ann Lee (101)" in shown
        assert shown.index("What it changed") < shown.index("Arguments:")
        assert "Yes, undo" in browser.get(undo).text and price() == 9
        Book.objects.filter(pk=101).update(price=10)
        for refused in (browser.get(undo).text, browser.post(undo, {"confirmed": "yes"}).text):
            assert "and is now &quot;10.00&quot;" in refused and "Yes, undo" not in refused
        Book.objects.filter(pk=101).update(price=9)
        done = browser.post(undo, {"confirmed": "yes"}, follow=True).text
        assert f'It undid <a href="{page}">' in done and price() == 4
        shown = browser.get(page).text
        assert "It was undone by" in shown and "Next call" in shown and undo not in shown
        assert "Ann Roe" not in browse("clerk").get(page).text  # Who may not view authors.
        assert browse("visitor").post(undo, {"confirmed": "yes"}).status_code != 200

    def test_a_filter_and_one_action_undo_a_tokens_calls(self, agent, boss, browse):
        token, _ = AccessToken.objects.issue(boss.user, "laptop")
        for pk, new in [(101, 1), (102, 2), (101, 3)]:
            agent("boss", auth=token).value(CHANGE, id=pk, price=new)
        boss.value(CHANGE, id=103, price=5), boss.names()
        browser, page = browse("boss"), url("toolcall_changelist")

        def count(**query):
            return browser.get(page, query).context["cl"].result_count

        assert (count(), count(changed=1), count(model="library.Book", token=token.pk)) == (5, 4, 3)
        assert count(model="library.Copy") == count(since="2999-01-01T14:00") == 0
        assert browser.get(page, {"since": "soon"}).url.endswith("?e=1")
        assert "Price: <bdi>4.00</bdi> → <bdi>1.00</bdi>" in browser.get(page).text
        action = {"action": "undo", "select_across": 1, "_selected_action": latest(), "index": 0}
        preview = browser.post(f"{page}?token={token.pk}&since=2020-01-01T14:00", action)
        confirmed = {"calls": preview.context["keys"], "confirmed": "yes"}
        browser.post(url("toolcall_undo_chosen"), confirmed)
        assert (price(101), price(102), price(103)) == (4, 8, 5)

    def test_the_command_takes_the_same_filters(self, agent, boss, clerk, monkeypatch):
        for caller, pk in ((boss, 101), (clerk, 102)):
            token, _ = AccessToken.objects.issue(caller.user, "laptop")
            agent(caller.user.email, auth=token).value(CHANGE, id=pk, price=1)
        undo = ("undo", "--user", "boss", "--since", "2020-01-01", "--token", "laptop")
        assert "Several have that name" in command(*undo)
        assert "either the ids" in command("undo", "--user", "boss")
        assert "--caller is empty" in command(*undo, "--caller", "")
        undo += ("--caller", "clerk")
        assert '"1.00" → "8.00"' in command(*undo, "--dry-run")
        monkeypatch.setattr("sys.stdin", io.StringIO())
        assert "--noinput" in command(*undo) and price(102) == 1
        assert "Undone" in command(*undo, "--noinput") and (price(101), price(102)) == (1, 8)

    def test_search_takes_what_the_pages_show(self, boss, browse):
        boss.value(CHANGE, id=101, price=9)
        boss.call_tool("lend_library_book", ids=[101])
        boss.value(CHANGE, id=102, price=9)
        first, second, other = ToolCall.objects.order_by("pk")

        def found(text):
            listed = browser.get(url("toolcall_changelist"), {"q": text}).context["cl"]
            return list(listed.result_list)

        browser = browse("boss")
        for text in (
            *("Book 101", "book #101", "Updated  Book 101: Atlas All calls that changed it"),
            *('Updated library.Book:101 "Atlas"', "Book 101 “Atlas”", "Book object (101)"),
        ):
            assert found(text) == [second, first]
        for text in (str(other), f"#{other.pk}", other.call_id):
            assert found(text) == [other]
        assert found(f"Book #{other.pk}") == [] and "no call's id" in command(
            "undo", f"Book #{other.pk}", "--user", "boss"
        )
        boss.value("run_batch", name=CHANGE, rows=[{"id": 103, "price": 9}])
        assert [call.tool for call in found(CHANGE)] == ["run_batch", CHANGE, CHANGE]
        browser = browse("porter")
        assert found("Book 101") == []

    def test_history_keeps_the_sites_template(self, boss, browse, settings, tmp_path):
        (folder := tmp_path / "admin/library/book").mkdir(parents=True)
        (folder / "object_history.html").write_text(
            '{% extends "admin/object_history.html" %}'
            "{% block content %}Our own.{{ block.super }}{% endblock %}"
        )
        settings.TEMPLATES = [{**settings.TEMPLATES[0], "DIRS": [tmp_path]}]
        page = reverse("admin:library_book_history", args=[101])
        assert "Our own." in browse("boss").get(page).text
        boss.call_tool("lend_library_book", ids=[101, 102])
        shown = browse("clerk").get(page).text
        assert "Our own." in shown and "Out (out)" in shown and "Bestiary" not in shown
        assert BookAdmin.object_history_template is None
        Member.objects.get(email="clerk").user_permissions.remove(
            Permission.objects.get(codename="view_toolcall")
        )
        assert "lend_library_book" not in browse("clerk").get(page).text

    def test_an_admin_that_works_out_its_history_template_keeps_it(self, boss, browse, settings):
        class Polymorphic(admin.ModelAdmin):
            object_history_template = property(lambda self: ["admin/object_history.html"])

        boss.value(CHANGE, id=101, price=9)
        all_sites.discard(site := admin.AdminSite(name="other"))
        site.register(Book, Polymorphic), mcp_tools.admin.register(site)
        settings.ROOT_URLCONF = urls = types.ModuleType("urls")
        urls.urlpatterns = [path("", site.urls)]
        assert f"{CHANGE} #" in browse("boss").get("/library/book/101/history/").text
