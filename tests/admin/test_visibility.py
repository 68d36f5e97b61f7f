"""Who sees what. Each member of staff is in the team "red", and the admin keeps them to it."""

import io
import json
import re
from functools import wraps
from types import SimpleNamespace

import pytest
from django.contrib import admin
from django.contrib.admin.models import CHANGE, LogEntry
from django.core.cache import cache
from django.core.mail import send_mail
from django.core.management import CommandError, call_command
from django.db import connection
from django.test.utils import CaptureQueriesContext
from pydantic import SecretStr

from mcp_tools import Hint, ToolError
from mcp_tools.admin.tool_lists import add_missing_rows
from mcp_tools.drf import register_model
from mcp_tools.models import StoredCall, ToolCall, ToolSetting
from mcp_tools.models.audit import Change
from mcp_tools.secrets.sealing import unseal
from mcp_tools.testing import MCPClient
from tests.admin.conftest import tool_url, url
from tests.site.desk.models import Member, Note, Project, Ticket
from tests.site.urls import other_site
from tests.stored.conftest import start

AUDITOR = ("view_toolcall", "view_ticket", "view_project")


def set_team(get_response):
    def middleware(request):
        request.team = getattr(request.user, "team", None)
        return get_response(request)

    return middleware


class OwnTeam(admin.ModelAdmin):
    def get_queryset(self, request):
        rows = super().get_queryset(request)
        return rows if request.user.is_superuser else rows.filter(team=request.team)


@pytest.fixture(autouse=True)
def desk(settings, clerk):
    settings.MIDDLEWARE = [*settings.MIDDLEWARE, f"{__name__}.set_team"]
    red, blue = (
        Ticket.objects.create(team=team, title=title, owner=clerk)
        for team, title in (("red", "Leaking tap"), ("blue", "Merger"))
    )
    return SimpleNamespace(red=red.pk, blue=blue.pk)


@pytest.fixture
def show():
    """Give a model an admin, for one test."""
    registered = []

    def show(model, kind=admin.ModelAdmin, site=admin.site, **options):
        # Out of the menu, as the site's URLs were made without it.
        site.register(model, kind, has_module_permission=lambda *_: False, **options)
        registered.append((site, model))

    yield show
    for site, model in registered:
        site.unregister(model)


@pytest.fixture
def run(registry, mcp):
    """Call a function as a tool, and give the address of the call's page."""

    def run(function):
        def tool() -> None:
            function()

        registry.tool(tool, name=(name := f"tool{len(registry.tools)}"), description="Writes.")
        mcp.call_tool(name)
        return url("toolcall_change", ToolCall.objects.get(tool=name).pk)

    return run


@pytest.fixture
def found(browser):
    def found(q, **query):
        listed = browser.get(url("toolcall_changelist"), {"q": q, **query}).context["cl"]
        return [call.tool for call in listed.result_list]

    return found


def command(*arguments):
    call_command("mcp", *arguments, stdout=(output := io.StringIO()))
    return output.getvalue()


def close_all():
    Ticket.objects.update(closed=True)


class TestRows:
    def test_get_queryset_hides_a_row_from_the_page_and_the_search(
        self, browser, become, show, run, found, desk
    ):
        show(Ticket, OwnTeam)
        page = run(close_all)
        assert "Merger" in browser.get(page).text and found("merger") == ["tool0"]
        become(*AUDITOR)
        text = browser.get(page).text
        assert "Leaking tap" in text and "Merger" not in text
        assert "Hidden from you: Updated 1 ticket." in text
        assert found("leaking") == found(f"desk.Ticket:{desk.red}") == ["tool0"]
        assert found("merger") == found(f"desk.Ticket:{desk.blue}") == found(f"#{desk.blue}") == []

    @pytest.mark.parametrize("decorate", [lambda f: f, wraps(admin.ModelAdmin.has_view_permission)])
    def test_a_permission_for_each_object_decides(
        self, browser, become, show, run, found, decorate
    ):
        @decorate
        def has_view_permission(self, request, obj=None):
            return obj is None or obj.team == "red"

        show(Ticket, has_view_permission=has_view_permission)
        page = run(close_all)
        become("view_toolcall")
        assert "Leaking" in browser.get(page).text and "Merger" not in browser.get(page).text
        assert (found("leaking"), found("merger")) == (["tool0"], [])

    def test_a_superuser_does_not_see_what_the_admin_hides_from_them(self, browser, show, run):
        show(Ticket, get_queryset=lambda self, request: Ticket.objects.filter(team="red"))
        text = browser.get(run(close_all)).text
        assert "Leaking" in text and "Merger" not in text

    @pytest.mark.parametrize("kind, is_shown", [(OwnTeam, False), (admin.ModelAdmin, True)])
    def test_a_deleted_row_is_for_superusers_if_the_admin_filters(
        self, browser, become, show, run, found, desk, clerk, kind, is_shown
    ):
        show(Ticket, kind)
        page = run(lambda: Ticket.objects.filter(team="blue").delete())
        Ticket.objects.create(pk=desk.blue, team="red", owner=clerk)
        assert "Merger" in browser.get(page).text and found("merger") == ["tool0"]
        become(*AUDITOR)
        assert ("Merger" in browser.get(page).text) == bool(found("merger")) == is_shown

    def test_any_site_that_is_served_and_admits_them_may_show_it(
        self, browser, become, show, run, monkeypatch
    ):
        show(Ticket, OwnTeam)
        show(Ticket, site=admin.AdminSite("admin"))
        page = run(close_all)
        become(*AUDITOR)
        assert "Merger" not in browser.get(page.replace("/admin/", "/other/")).text
        show(Ticket, site=other_site)
        assert "Merger" in browser.get(page).text
        monkeypatch.setattr(other_site, "has_permission", lambda request: False)
        assert "Merger" not in browser.get(page).text

    def test_an_admin_that_fails_hides_its_rows(self, browser, become, show, run):
        show(Ticket, get_queryset=lambda self, request: request.missing)
        page = run(close_all)
        assert "Merger" in browser.get(page).text
        become(*AUDITOR)
        assert "Hidden from you: Updated 2 tickets." in browser.get(page).text

    def test_an_inline_row_goes_by_its_parent(self, browser, become, show, run, found, clerk):
        class Tickets(admin.TabularInline):
            model, fields = Ticket, ["title", "closed"]

        def get_queryset(self, request):
            return Project.objects.filter(name=request.team)

        show(Project, inlines=[Tickets], get_queryset=get_queryset)
        for team in ("red", "blue"):
            Ticket.objects.filter(team=team).update(project=Project.objects.create(name=team))
        pages = [
            run(lambda: Ticket.objects.update(closed=True, due="2031-02-03")),
            run(lambda: Ticket.objects.all().delete()),
        ]
        become(*AUDITOR)
        text = browser.get(pages[1]).text
        assert "Leaking tap" in text and "Merger" not in text and not re.search(r"\b2031\b", text)
        assert (found("leaking"), found("merger")) == (["tool1"], [])
        assert "Merger" not in browser.get(pages[0]).text

    def test_the_admins_log_goes_by_its_object(self, browser, become, show, run, found, clerk):
        show(Ticket, OwnTeam)
        page = run(lambda: LogEntry.objects.log_actions(clerk.pk, Ticket.objects.all(), CHANGE))
        assert "Merger" in browser.get(page).text
        become(*AUDITOR, "view_logentry")
        text = browser.get(page).text
        assert "Leaking tap" in text and "Merger" not in text and found("merger") == []

    def test_many_rows_come_in_pages_with_few_queries(self, browser, become, show, run, clerk):
        show(Ticket, OwnTeam)
        few = run(close_all)
        Ticket.objects.bulk_create(
            Ticket(team=team, title=f"{team} {n}.", owner=clerk)
            for n in range(130)
            for team in ("red", "blue")
        )
        many = run(close_all)
        become(*AUDITOR)
        browser.get(few)
        counts = []
        for page in (few, many):
            with CaptureQueriesContext(connection) as queries:
                text = browser.get(page).text
            counts.append(len(queries))
        assert counts[0] == counts[1] and "100 of 130 rows" in text
        pages = text, browser.get(many, {"rows": 2}).text
        first, second = ({*re.findall(r"red (\d+)\.", each)} for each in pages)
        assert (len(first), len(second), len(first | second)) == (100, 30, 130)
        assert "0 of 130 rows" in browser.get(many, {"rows": "9" * 5_000}).text


class TestFields:
    def test_a_field_is_hidden_also_in_a_name(self, browser, become, show, run, found, clerk):
        def get_exclude(self, request, obj=None):
            return [] if request.user.is_superuser else ["title", "due"]

        def edit():
            Ticket.objects.update(due="2031-02-03", priority=2)
            LogEntry.objects.log_actions(clerk.pk, Ticket.objects.all(), CHANGE, "Merger")

        show(Ticket, get_exclude=get_exclude)
        page = run(edit)
        assert "2031-02-03" in browser.get(page).text and found("merger") == ["tool0"]
        become(*AUDITOR)
        text = browser.get(page).text
        assert "Urgent (2)" in text and "are left out" in text
        assert not re.search(r"\b2031\b", text) and "Merger" not in text and found("merger") == []

    @pytest.mark.parametrize("decorate", [lambda f: f, wraps(admin.ModelAdmin.get_fields)])
    def test_fields_may_differ_by_row_and_include_the_lists(
        self, browser, become, show, run, decorate
    ):
        @decorate
        def get_fields(self, request, obj=None):
            return ["title", "due"] if obj.team == "red" else ["title"]

        show(Ticket, get_fields=get_fields, list_display=["priority"])
        page = run(lambda: Ticket.objects.update(due="2031-02-03", priority=2))
        become(*AUDITOR)
        text = browser.get(page).text
        assert (text.count("2031-02-03"), text.count("Urgent (2)")) == (1, 2)


class TestDetails:
    @pytest.fixture(autouse=True)
    def tools(self, registry):
        def fail(who: str) -> None:
            """Fail."""
            raise ToolError("Bankrupt.")

        registry.tool(fail)
        registry.tool(fail, name="later", background=True)

    def test_they_are_for_the_caller_and_holders_of_the_permission(
        self, browser, become, registry, found
    ):
        def shown():
            listed = browser.get(url("toolcall_changelist")).text
            page = browser.get(url("toolcall_change", ToolCall.objects.get().pk)).text
            searches = [found("bankrupt"), found("zelda", tool="test:fail")]
            return {"Bankrupt" in listed, "Bankrupt" in page, "Zelda" in page, *map(bool, searches)}

        MCPClient(become("view_toolcall"), registry=registry).call_tool("fail", who="Zelda")
        assert shown() == {True}
        become("view_toolcall")
        assert shown() == {False}
        become("view_toolcall", "view_call_details")
        assert shown() == {True}

    def test_a_background_call_and_its_rounds_hide_them(self, browser, become, mcp):
        mcp.finish(call_id := start(mcp, "later", who="Zelda"))
        StoredCall.objects.update(status="failed", message="Bankrupt.")
        pages = [
            url("storedcall_change", call_id),
            url("toolcall_change", ToolCall.objects.get(tool="later").pk),
        ]
        for more, is_shown in (([], False), (["view_call_details"], True)):
            become("view_storedcall", "view_toolcall", *more)
            for text in (browser.get(page).text for page in pages):
                assert ("Zelda" in text) == ("Bankrupt" in text) == is_shown

    @pytest.mark.parametrize(
        "model, lookup",
        [
            ("toolcall", "detail__contains"),
            ("toolcall", "arguments__who__startswith"),
            ("storedcall", "masked_arguments__contains"),
            ("approval", "message__contains"),
        ],
    )
    def test_no_filter_reaches_them(self, browser, model, lookup):
        assert browser.get(url(f"{model}_changelist"), {lookup: "Z"}).status_code == 400


def retitle(ticket: int, title: str, pin: SecretStr | None = None) -> None:
    """Give a ticket another title."""
    title += pin.get_secret_value() if pin else ""
    Ticket.objects.filter(pk=ticket).update(title=title)
    send_mail(f"Now {title}", f"Dear owner of {title}", None, ["owner@example.com"])


class TestApprovals:
    @pytest.fixture(autouse=True)
    def tools(self, registry, show):
        show(Ticket, OwnTeam)
        registry.tool(retitle, approval="desk.change_ticket", rehearse=True)

    def test_only_calls_with_no_hidden_row_are_offered(self, browser, become, mcp, desk):
        red, blue = (start(mcp, "retitle", ticket=pk, title="Zelda") for pk in vars(desk).values())
        name = become("change_ticket").get_username()
        assert "Approvals (1)" in browser.get("/admin/").text
        listed = browser.get(url("approval_changelist")).text
        assert red in listed and blue not in listed
        decision = {"decision": "approve", "version": 0}
        refused = browser.post(url("approval_change", blue), decision, follow=True).text
        assert "not yours to see" in refused
        for action in ("approve", "reject"):
            with pytest.raises(CommandError, match="hides from you"):
                command(action, blue, "--user", name)
        assert "Rejected" in command("reject", red, "--user", name)

        become("change_ticket", "view_storedcall")
        for text in (
            browser.get(url("approval_changelist")).text,
            browser.post(url("approval_change", blue), decision).text,
            browser.get(url("approval_change", red)).text,
        ):
            assert "Merger" not in text and "Zelda" not in text and "owner@" not in text
        assert StoredCall.objects.get(pk=blue).status == "awaiting_approval"

    def test_a_new_row_is_not_taken_for_one_that_got_its_key(
        self, browser, become, registry, mcp, clerk
    ):
        @registry.tool(approval="desk.change_ticket", rehearse=True)
        def open_ticket() -> None:
            Ticket.objects.create(pk=77, team="blue", title="Takeover", owner=clerk)

        call_id = start(mcp, "open_ticket")
        Ticket.objects.create(pk=77, team="red", owner=clerk)
        assert "Takeover" in browser.get(url("approval_change", call_id)).text
        become("change_ticket")
        assert call_id not in browser.get(url("approval_changelist")).text

    def test_the_mail_is_shown_without_a_secret_argument(self, browser, become, mcp, desk):
        call_id = start(mcp, "retitle", ticket=desk.red, title="Tap ", pin="sesame")
        become("change_ticket")
        page = browser.get(url("approval_change", call_id)).text
        for text in (page, command("pending"), command("pending", "--json")):
            assert "owner@example.com" in text and "Dear owner of Tap ********" in text
            assert "sesame" not in text

    def test_an_edit_makes_a_request_stale_before_anyone_decides(self, browser, become, mcp, desk):
        def texts():
            pages = (url("approval_changelist"), url("approval_change", call_id))
            return [*(browser.get(page).text for page in pages), command("pending")]

        call_id = start(mcp, "retitle", ticket=desk.red, title="Tap")
        become("change_ticket")
        assert not any("stale" in text.lower() for text in texts())
        Ticket.objects.filter(pk=desk.red).update(title="Flood")
        for text in texts():
            assert "stale" in text.lower() and "Leaking tap" in text and "Flood" in text
        (edit,) = json.loads(command("pending", "--json"))[0]["edited_since"]
        assert edit["fields"] == [{"name": "title", "old": "Leaking tap", "new": "Flood"}]

    def test_the_list_makes_no_query_for_each_request(self, browser, become, mcp, desk):
        become("change_ticket")
        counts = []
        for title in ("a", "b", "c"):
            start(mcp, "retitle", ticket=desk.red, title="Tap")
            Ticket.objects.filter(pk=desk.red).update(title=title)
            with CaptureQueriesContext(connection) as queries:
                browser.get(url("approval_changelist"))
            counts.append(len(queries))
        assert counts[1] == counts[2]

    def test_a_call_that_was_not_rehearsed_shows_its_rows(
        self, browser, become, registry, boss, desk
    ):
        register_model(Ticket, fields=["title"], actions=["partial_update"], registry=registry)
        ToolSetting.objects.create(
            registry="test", name="partial_update_ticket", enabled=True, approval=True
        )
        agent = MCPClient(boss, registry=registry)
        red, blue = (
            start(agent, "partial_update_ticket", id=pk, title="Tap") for pk in vars(desk).values()
        )
        become("approve_call", "view_ticket")
        assert blue not in browser.get(url("approval_changelist")).text
        for text in (browser.get(url("approval_change", red)).text, command("pending")):
            assert "aimed at" in text and "Leaking tap" in text


@pytest.mark.parametrize("team, is_shown", [("red", True), ("blue", False)])
def test_a_confirmation_shows_what_the_admin_would(registry, show, desk, team, is_shown):
    show(Ticket, OwnTeam)
    registry.tool(retitle, confirm=True, rehearse=True)
    user = Member.objects.make("ann", "view_ticket", is_staff=True, team=team)
    (agent := MCPClient(user, registry=registry)).answers = [True]
    assert not agent.call_tool("retitle", ticket=desk.red, title="Tap", pin="sesame").is_error
    message = agent.questions[0]["message"]
    assert ("Leaking tap" in message) == ("Now Tap" in message) == is_shown
    assert "It would send 1 email." in message and "sesame" not in message


def test_without_the_admin_the_models_permission_decides(registry, show, desk, settings):
    show(Ticket, OwnTeam)
    settings.INSTALLED_APPS = [app for app in settings.INSTALLED_APPS if "admin" not in app]
    registry.tool(retitle, confirm=True, rehearse=True)
    for name, codenames in (("ann", ["view_ticket"]), ("bob", [])):
        agent = MCPClient(Member.objects.make(name, *codenames), registry=registry)
        agent.answers = [False]
        agent.call_tool("retitle", ticket=desk.blue, title="Tap")
        assert ("Merger" in agent.questions[0]["message"]) == bool(codenames)


def test_rehearse_shows_and_caches_nothing_hidden_or_secret(
    browser, become, declare, show, monkeypatch
):
    @declare(rehearse=True)
    def reset() -> None:
        """Reset."""
        close_all()
        Member.objects.update(password="new-password-hash")

    show(Ticket, OwnTeam)
    add_missing_rows()
    cached = []
    monkeypatch.setattr(cache, "set", lambda key, value, *timeout: cached.append(value))
    become("view_toolsetting", "try_tool", "view_ticket", "view_member")
    page = browser.post(tool_url("try", "reset"), {"rehearse": "yes"}).text
    for text in (page, unseal(*cached)):
        assert "Leaking tap" in text and "Merger" not in text and "new-password" not in text


def test_a_tools_page_names_what_a_read_wrote(browser, declare, clerk):
    @declare(annotations=Hint.READ_ONLY)
    def peek() -> None:
        """Look."""
        close_all()

    add_missing_rows()
    assert "tried to write" not in browser.get(tool_url("change", "peek")).text
    MCPClient(clerk).call_tool("peek")
    shown = browser.get(tool_url("change", "peek")).text.partition("tried to write")[2]
    assert "desk.Ticket" in shown and "BOOKKEEPING" in shown


def test_a_search_says_which_calls_may_have_changed_an_object(browser, run):
    page = run(lambda: Note.objects.create(text="milk"))
    call = ToolCall.objects.get()
    Change.objects.create(call=call, action="unlisted", model="desk.Note", count=5)

    def listed(q):
        return browser.get(url("toolcall_changelist"), {"q": q}).text.partition("may have")[2]

    assert page in listed("desk.Note:99") and page in listed("cheese")
    assert listed("desk.Ticket:99") == listed("milk") == ""
    for arguments in (["--object", "desk.Note:99"], ["desk.Note:99"], ["cheese"]):
        text = command("calls", *arguments)
        assert "may have changed" in text and str(call) in text and "No calls" not in text
    assert json.loads(command("calls", "desk.Note:99", "--json"))[0]["may_have_changed"]
    assert command("calls", "--object", "desk.Ticket:99") == "No calls were found.\n"
