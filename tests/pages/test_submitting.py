import json

import pytest
from django.contrib.auth.models import AnonymousUser
from django.utils import translation

from mcp_tools import registry as default_registry
from mcp_tools.models import AccessToken, StoredCall, ToolCall
from mcp_tools.pages import register_pages
from mcp_tools.pages.rules import selections
from tests.pages import urls
from tests.pages.conftest import Visitor
from tests.site.desk.models import Note, Ticket
from tests.support.http import text_of


@pytest.fixture
def edit(ticket):
    return f"/tickets/{ticket.pk}/"


def notes():
    return list(Note.objects.order_by("pk").values_list("text", flat=True))


def test_a_field_left_out_keeps_its_present_value(agent, edit):
    form = agent.form(edit)
    Ticket.objects.update(title="Edited meanwhile")
    page = agent.submit(form, {"priority": "urgent"})
    assert (page["path"], page["changed"]) == ("/tickets/", ["changed 1 ticket"])
    assert page["messages"] == ["Saved Edited meanwhile."]
    assert Ticket.objects.get().get_priority_display() == "Urgent"
    assert ToolCall.objects.filter(tool="submit_desk_edit", changes__isnull=False).exists()


@pytest.mark.parametrize("status", [200, 302, 400, 422])
def test_a_forms_errors_fail_the_call_whatever_the_status(agent, edit, status):
    form = agent.form(f"{edit}?status={status}")
    assert "title: This field is required." in agent.refusal(form, {"title": ""})
    assert agent.submit(form, {"title": "Drip"})["changed"]


@pytest.mark.parametrize(
    ("values", "problem"),
    [
        ({"text": "redirect"}, "may have ignored"),
        ({"text": "anything"}, "may have ignored"),
        ({"text": "blank"}, "may have ignored"),
        ({"text": "sign in"}, "saved nothing"),
        ({"text": "log"}, "Taken."),
        ({"text": "complain"}, "Not today."),
        ({"text": "later refused"}, "Declined."),
        ({"text": "mark"}, "Too short."),
        ({"text": "save", "unread": "x"}, "unread: The site ignored this field"),
        ({"text": "save", "extra": "x"}, "Unknown argument"),
    ],
)
def test_what_the_site_refused_or_ignored_is_not_done(agent, values, problem):
    assert problem in agent.refusal(agent.form("/by-hand/"), values)
    assert notes() == []


def test_a_form_that_may_have_acted_elsewhere_cannot_be_retried(agent):
    form = agent.form("/by-hand/")
    assert "outside the database" in agent.refusal(form, {"text": "redirect"})
    assert "submitted already" in agent.refusal(form, {"text": "redirect"})


@pytest.mark.parametrize(
    ("text", "path", "changed"),
    [
        ("cookie", "/tickets/", []),
        ("search", "/tickets/?text=search", []),
        ("later", "/tickets/", ["added 1 note"]),
    ],
)
def test_a_form_may_act_through_its_redirect(agent, text, path, changed):
    page = agent.submit(agent.form("/by-hand/"), {"text": text})
    assert (page["path"], page["changed"], len(notes())) == (path, changed, len(changed))
    assert ("No row was changed" in page["notice"]) == (not changed)


@pytest.mark.parametrize("is_anonymous", [False, True])
def test_a_page_that_adds_a_row_keeps_its_forms_and_forgets_that_row(agent, is_anonymous):
    agent.user = AnonymousUser() if is_anonymous else agent.user
    form = agent.form("/cart/")
    Note.objects.create(text="Another's")  # On SQLite, it gets the id of the one that was undone.
    agent.submit(form, {"text": "Tea"})
    assert notes() == ["Another's", "Tea"]


def test_a_form_is_refused_in_a_batch(agent, edit):
    calls = [{"name": "submit_form", "arguments": {"form": agent.form(edit)}}]
    assert "Call it on its own" in agent.failure("run_batch", calls=calls)


def test_a_reply_that_saved_nothing_says_so_and_comes_in_parts(agent):
    page = agent.submit(agent.form("/by-hand/"), {"text": "answer"})
    assert page["changed"] == [] and "No row was changed" in page["notice"]
    rest = agent.open(**page["next"])
    assert (page["text"] + rest["text"]).count("A long line") == 1_000


def test_a_handle_is_its_callers_own_and_works_once(agent, edit, clerk, boss, registry):
    form = agent.form(edit)
    token = AccessToken.objects.issue(clerk, "other")[0]
    for other in (Visitor(boss, registry=registry), Visitor(auth=token, registry=registry)):
        assert "not one of yours" in other.refusal(form)
    agent.submit(form, {"title": "Drip"})
    assert "submitted already" in agent.refusal(form, {"title": "Flood"})


def test_a_rows_form_is_never_taken_for_another_rows(agent, ticket, clerk):
    other = Ticket.objects.create(team=clerk.team, owner=clerk, title="Other")
    forms = {each["about"]: each["form"] for each in agent.open("/tickets/")["forms"][1:]}
    ticket.delete()
    assert "may have ignored" in agent.refusal(forms["Leak"])
    assert not Ticket.objects.get().closed
    agent.submit(forms["Other"])
    assert Ticket.objects.get(pk=other.pk).closed


def test_a_nonce_in_the_session_survives_fetching_the_form_again(agent):
    agent.submit(agent.form("/once/"))
    assert notes() == ["Once"]


@pytest.mark.parametrize("is_anonymous", [False, True])
def test_a_wizard_keeps_its_session(agent, is_anonymous):
    agent.user = AnonymousUser() if is_anonymous else agent.user
    second = agent.submit(agent.form("/wizard/"), {"first": "One"})["forms"][0]["form"]
    agent.submit(second, {"second": "two"})
    assert notes() == ["One two"]


def test_rows_of_a_formset_are_changed_added_and_deleted(agent):
    Note.objects.bulk_create([Note(text="a"), Note(text="b")])
    stale, form = agent.form("/notes/"), agent.form("/notes/")
    assert "form-2-text: Ensure" in agent.refusal(form, {"form-2-text": "x" * 201})
    values = {"form-0-text": "", "form-0-DELETE": True, "form-1-text": "B", "form-2-text": "c"}
    agent.submit(form, values)
    assert notes() == ["B", "c"]
    assert "has changed" in agent.refusal(stale, {"form-0-text": "A"})


def test_a_form_that_only_reads_works_with_a_read_only_token(agent, ticket, clerk):
    agent.auth = AccessToken.objects.issue(clerk, "reader", read_only=True)[0]
    search, close = agent.open("/tickets/")["forms"]
    assert agent.submit(search["form"], {"q": "é&x"})["path"] == "/tickets/?q=%C3%A9%26x"
    assert "request_upload" not in [tool.name for tool in agent.list_tools()]
    assert close["switched_off"] and "switched off" in agent.refusal(close["form"])


def test_submissions_start_off_and_each_has_its_own_switch(visit, edit):
    agent = visit(writes=False, options={"submit_desk_close": {"enabled": True}})
    assert "submit_desk_edit" in agent.refusal(agent.form(edit), {"title": "Drip"})
    assert "not sent to this page" in agent.failure("submit_desk_close", form=agent.form(edit))
    assert agent.submit(agent.form("/tickets/", 1))["changed"] == ["changed 1 ticket"]


def test_a_file_goes_up_and_comes_down(agent, edit):
    agent.submit(agent.form(edit), {"attachment": {"name": "a.txt", "text": "Hello"}})
    assert agent.call_tool("open_page", path=f"{edit}file/").content[1].resource.text == "Hello"
    result = agent.call_tool("submit_form", form=agent.form("/by-hand/"), values={"text": "export"})
    assert result.content[1].resource.text == "a,b\n"


def test_a_file_may_be_an_upload(agent, edit, client):
    upload = json.loads(agent.call_tool("request_upload", name="scan.txt").content[0].text)
    client.put(upload["url"], b"Scanned", SERVER_NAME="127.0.0.1")
    agent.submit(agent.form(edit), {"attachment": {"upload": upload["upload"]}})
    assert Ticket.objects.get().attachment.read() == b"Scanned"


def test_a_form_under_another_languages_prefix(agent, settings):
    settings.MIDDLEWARE = [*settings.MIDDLEWARE, "django.middleware.locale.LocaleMiddleware"]
    assert "caractères" in agent.refusal(agent.form("/fr/memo/"), {"form-0-text": "x" * 201})
    agent.submit(agent.form("/memo/"), {"form-0-text": "Hello"})
    assert notes() == ["Hello"]


def test_a_decimal_point_is_never_taken_to_separate_thousands(agent, settings):
    settings.LANGUAGE_CODE, settings.USE_THOUSAND_SEPARATOR = "de", True
    with translation.override("de"):
        assert "reads this as 1234" in agent.refusal(agent.form("/weigh/"), {"weight": 1.234})
        for weight in (1.5, "1,234"):
            agent.submit(agent.form("/weigh/"), {"weight": weight})
    assert notes() == ["1.5", "1.234"]


def test_under_the_search_listing_a_forms_own_tool_is_not_found(agent, edit, configure):
    configure(LISTING="search")
    assert {"open_page", "submit_form"} <= {tool.name for tool in agent.list_tools()}
    assert "submit_desk" not in text_of(agent.call_tool("search_tools", query="submit desk edit"))
    arguments = {"form": agent.form(edit), "values": {"title": "Drip"}}
    assert "not read-only" in agent.failure(
        "call_read_tool", name="submit_form", arguments=arguments
    )
    assert not agent.call_tool("call_write_tool", name="submit_form", arguments=arguments).is_error


def test_a_control_that_is_not_on_show_goes_as_the_page_has_it(agent, show, ticket):
    (form,) = show(
        '<form method="post" action="/tickets/close/">{% csrf_token %}<button>Close</button>'
        f'<div hidden><select name="id"><option>{ticket.pk}</select></div></form>'
    )["forms"]
    assert form["partly_needs_javascript"]
    assert "Unknown argument" in agent.refusal(form["form"], {"id": 0})
    assert agent.submit(form["form"])["changed"] == ["changed 1 ticket"]


@pytest.mark.parametrize("closed", [False, True])
def test_a_field_that_the_page_lacks_is_not_emptied(agent, show, edit, closed):
    Ticket.objects.update(closed=closed)
    (form,) = show(
        f'<form method="post" action="{edit}">{{% csrf_token %}}'
        '<input name="title"><input name="priority" value="1"></form>'
    )["forms"]
    result = agent.call_tool("submit_form", form=form["form"], values={"title": "Drip"})
    assert result.is_error == ("emptied closed" in text_of(result)) == closed
    assert Ticket.objects.filter(title="Leak" if closed else "Drip", closed=closed).exists()


def test_a_field_that_the_page_has_can_be_emptied(agent, edit):
    Ticket.objects.update(closed=True)
    agent.submit(agent.form(edit), {"closed": False})
    assert not Ticket.objects.get().closed


def test_a_row_that_is_saved_as_it_was_gets_a_notice(agent, edit):
    page = agent.submit(agent.form(edit))
    assert page["changed"] == [] and page["notice"].startswith("No row was changed")


@pytest.mark.parametrize(
    ("text", "notice"),
    [("warn", "The site gave a warning"), ("Over the limit", "What you typed"), (" As Typed ", "")],
)
def test_a_write_that_may_not_be_the_forms_work_gets_a_notice(agent, text, notice):
    page = agent.submit(agent.form("/by-hand/"), {"text": text})
    assert (page["changed"], "notice" in page) == (["added 1 note"], bool(notice))
    assert page.get("notice", "").startswith(notice)


def test_what_raw_sql_has_stored_is_not_doubted(agent, ticket):
    assert "notice" not in agent.submit(agent.form("/by-hand/"), {"text": "raw"})


def test_a_view_that_copies_the_post_gets_lists_as_from_a_browser(agent):
    agent.submit(agent.form("/by-hand/"), {"text": "copied"})
    assert notes() == ["copied"]


def test_an_empty_list_takes_no_value_and_says_why(agent, show):
    (form,) = show(urls.POST + '<select name="zone"></select></form>')["forms"]
    assert "offers none, unless JavaScript" in agent.refusal(form["form"], {"zone": "UTC"})


def test_a_form_with_a_made_up_token_gets_nowhere(agent, show, ticket):
    (form,) = show(
        '<form method="post" action="/tickets/close/">'
        f'<input type="hidden" name="csrfmiddlewaretoken" value="{"a" * 64}">'
        f'<input type="hidden" name="id" value="{ticket.pk}"><button>Read more</button></form>'
    )["forms"]
    assert "403" in agent.refusal(form["form"]) and not Ticket.objects.get().closed


@pytest.mark.parametrize("to", ["/purge/", "../../purge/", "/%2570urge/", "desk:purge"])
def test_a_page_that_the_caller_chose_to_follow_is_only_read(agent, edit, mailoutbox, to):
    Note.objects.create(text="Kept")
    page = agent.submit(agent.form(f"{edit}?next={to}"), {"title": "Drip"})
    assert (notes(), mailoutbox, Ticket.objects.get().title) == (["Kept"], [], "Drip")
    assert page["changed"] == ["changed 1 ticket"] and "only read" in page["not_shown"][0]
    assert "text" not in page


def test_a_page_that_the_caller_chose_is_given(agent, edit):
    page = agent.submit(agent.form(f"{edit}?next=/tickets/"), {"title": "Drip"})
    assert "Drip" in page["text"] and page["messages"] == ["Saved Drip."]


def test_what_the_sites_own_next_page_saves_is_counted(agent):
    page = agent.submit(agent.form("/by-hand/"), {"text": "save and go on"})
    assert (page["changed"], notes()) == (["added 1 note"] * 2, ["Saved"] * 2)


def test_a_save_stands_though_the_next_page_is_not_open(agent, edit):
    page = agent.submit(agent.form(f"{edit}?next=/safe/"), {"title": "Drip"})
    assert "47x11" not in str(page) and "/safe/" in page["not_shown"][0]
    assert (page["messages"], Ticket.objects.get().title) == (["Saved Drip."], "Drip")


def test_an_approver_sees_the_page_the_labels_and_the_values(visit, edit, boss, registry):
    agent = visit(options={"submit_*": {"approval": True}})
    agent.submit(agent.form(edit), {"priority": "urgent", "closed": True})
    call = StoredCall.objects.get()
    assert call.inputs["arguments"]["page"] == edit
    assert call.inputs["arguments"]["values"] == {
        "Priority (priority)": "Urgent (2)",
        "Closed (closed)": True,
    }
    assert not Ticket.objects.get().closed
    Visitor(boss, registry=registry).approve(call.pk)
    assert not agent.finish(call.pk).is_error and Ticket.objects.get().closed


def test_a_form_that_waits_keeps_nothing_of_fetching_its_page_again(visit):
    agent = visit(options={"submit_*": {"approval": True}})
    agent.submit(agent.form("/cart/"), {"text": "Tea"})
    assert StoredCall.objects.exists() and notes() == []


def test_an_approved_label_that_now_means_another_choice_waits_again(
    visit, boss, registry, monkeypatch
):
    agent = visit(options={"submit_*": {"approval": True}})
    html = urls.POST + '<select name="a"><option value="0">None<option value="1">Ada</select>'
    monkeypatch.setattr(urls.shown, "html", html, raising=False)
    agent.submit(agent.form("/shown/"), {"a": "Ada"})
    call = StoredCall.objects.get()
    monkeypatch.setattr(urls.shown, "html", html.replace('"1"', '"2"'))
    Visitor(boss, registry=registry).approve(call.pk)
    agent.finish(call.pk)
    assert StoredCall.objects.get().inputs["arguments"]["values"] == {"a": "Ada (2)"}


def test_a_confirmation_names_the_row_and_a_rehearsal_spends_nothing(visit, ticket):
    agent = visit(options={"submit_*": {"confirm": True, "rehearse": True}})
    form = agent.form("/tickets/", 1)
    agent.answers = [True]
    agent.submit(form)
    assert '"form": "Leak"' in agent.questions[0]["message"] and Ticket.objects.get().closed


def test_values_may_come_as_json_text_and_a_mask_keeps_its_secret(agent, edit, configure):
    configure(SECRET_FIELDS=["desk.Ticket.title"])
    (form,) = agent.open(edit)["forms"]
    values = {each["name"]: each.get("value") for each in form["fields"]} | {"closed": True}
    result = agent.call_tool("submit_form", form=form["form"], values=json.dumps(values))
    assert not result.is_error and "Leak" not in text_of(result) + str(form)
    assert Ticket.objects.filter(title="Leak", closed=True).exists()


@pytest.mark.parametrize("as_sent", [dict, json.dumps])
@pytest.mark.parametrize("approval", [False, True])
def test_a_value_that_went_into_a_secret_field_is_not_logged(
    visit, edit, configure, boss, registry, as_sent, approval
):
    configure(SECRET_FIELDS=["desk.Ticket.title"])
    agent = visit(options={"submit_*": {"approval": approval}})
    values = as_sent({"title": "open-sesame", "priority": "Urgent"})
    agent.call_tool("submit_form", form=agent.form(edit), values=values)
    for call in StoredCall.objects.all():
        Visitor(boss, registry=registry).approve(call.pk)
        agent.finish(call.pk)
    assert Ticket.objects.get().title == "open-sesame"
    logged = str(list(ToolCall.objects.values_list("arguments")))
    assert "Urgent" in logged and "sesame" not in logged
    assert "sesame" not in str([each.inputs for each in StoredCall.objects.all()])


def test_staff_see_the_tool_and_its_approval(settings, declare, edit, clerk, boss, client):
    settings.ROOT_URLCONF = "tests.pages.urls"
    register_pages(["desk:edit"], options={"submit_*": {"enabled": True, "approval": True}})
    try:
        agent = Visitor(clerk)
        agent.submit(agent.form(edit), {"title": "<b>Drip</b>"})
        client.force_login(boss)
        listing = client.get("/admin/mcp_tools/toolsetting/", SERVER_NAME="localhost").text
        url = f"/admin/mcp_tools/approval/{StoredCall.objects.get().pk}/change/"
        approval = client.get(url, SERVER_NAME="localhost", follow=True).text
    finally:
        del selections[default_registry]
    assert "submit_desk_edit" in listing
    assert "Title (title)" in approval and "&lt;b&gt;Drip" in approval


def test_a_standing_alert_does_not_fail_the_form_on_a_reply(agent, show):
    page = show(
        '<div class="modal"><p class="alert-danger">This cannot be undone.</p></div>'
        '<p>Step: {{ request.POST.a }}</p>{% if request.POST.a != "last" %}'
        + urls.POST
        + '<input name="a"></form>{% endif %}'
    )
    for step in ("preview", "last"):
        page = agent.submit(page["forms"][0]["form"], {"a": step})
        assert f"Step: {step}" in page["text"]
