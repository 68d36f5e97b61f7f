import io
import threading

import pytest
from django.contrib.sessions.models import Session
from django.core import mail
from django.core.management import call_command

from mcp_tools import Hint, Registry, ToolError
from mcp_tools.exceptions import DeclarationError
from mcp_tools.models import AccessToken, ToolSetting
from mcp_tools.pages import browser, register_pages
from tests.pages import urls
from tests.pages.conftest import Visitor
from tests.site.desk.models import Ticket


def test_a_page_is_its_main_content_and_its_forms(agent, ticket, boss):
    Ticket.objects.create(team="blue", owner=boss, title="Theirs")
    page = agent.open("/tickets/")
    assert (page["path"], page["title"]) == ("/tickets/", "Desk")
    assert f"| Leak | [pencil](/tickets/{ticket.pk}/)" in page["text"]
    assert "Theirs" not in page["text"] and "Notes" not in page["text"]
    search, close = page["forms"]
    assert (search["opens"], search["fields"]) == ("/tickets/", [{"name": "q"}])
    assert (close["about"], close["buttons"]) == ("Leak", ["Close"])


def test_navigation_comes_with_the_home_page_or_when_asked_for(agent):
    assert "[Notes](/notes/)" in agent.open("/")["text"]
    assert "[Notes](/notes/)" in agent.open("/tickets/", navigation=True)["text"]


def test_without_a_main_element_the_menus_are_left_out_but_not_the_paging(show):
    page = show('<nav><a href="/a/">Menu</a></nav><p>Rows<nav><a href="?page=2">Next</a></nav>')
    assert page["text"].split() == ["Rows", "[Next](/shown/?page=2)"]


@pytest.mark.parametrize(
    "path",
    [
        "tickets/",
        " /tickets ",
        "http://127.0.0.1/tickets/",
        "/notes/../tickets/#top",
        "/%74ickets/",
    ],
)
def test_a_path_is_taken_as_people_write_it(agent, path):
    assert agent.open(path)["forms"][0]["opens"].endswith("ickets/")


@pytest.mark.parametrize(
    "path",
    [
        "/safe/",
        "/go/?to=/safe/",
        "/tickets/../safe/",
        "/missing/",
        "//example.com/tickets/",
        "/go/?to=https://example.com/tickets/",
        "file:///tickets/",
        "/tickets/%00",
        "/login/",
        "/account/api-keys/",
        "/account/close/",
        "/enter/",
        "/admin/",
        "/other/",
        "/api/",
        "/connected-apps/",
        "/mcp",
    ],
)
def test_some_pages_are_not_opened(agent, boss, path):
    agent.user = boss
    assert "is not a page that you can open" in agent.failure("open_page", path=path)


def test_the_site_decides_who_sees_a_page(agent, ticket, boss, registry):
    boss.team = "blue"
    assert "No Ticket" in Visitor(boss, registry=registry).failure(
        "open_page", path=f"/tickets/{ticket.pk}/"
    )


def test_opening_a_page_keeps_nothing(agent, ticket):
    assert "Nothing was kept" in agent.failure("open_page", path="/meddle/?write")
    assert Ticket.objects.get().title == "Leak"


def test_opening_a_page_sends_no_mail_even_from_a_thread(agent, client):
    assert "none was sent" in agent.open("/meddle/")["notice"]
    agent.open("/meddle/?late")
    urls.mailers[-1].start()
    urls.mailers[-1].join()
    assert mail.outbox == []
    client.get("/meddle/", SERVER_NAME="localhost")
    assert len(mail.outbox) == 1


@pytest.mark.parametrize("fails", [False, True])
def test_any_other_reads_mail_from_a_thread_waits_for_its_end(mcp, registry, fails):
    @registry.tool(annotations=Hint.READ_ONLY)
    def report():
        thread = threading.Thread(target=mail.EmailMessage("Hi", to=["ada@example.com"]).send)
        thread.start()
        thread.join()
        assert mail.outbox == []
        if fails:
            raise ToolError("No.")

    assert mcp.call_tool("report").is_error == fails
    assert len(mail.outbox) == (not fails)


@pytest.mark.parametrize("fails", [False, True])
def test_a_reads_late_mail_waits_for_the_batch_that_it_is_in(mcp, registry, fails):
    threads = []

    @registry.tool(annotations=Hint.READ_ONLY)
    def report():
        threads.append(threading.Thread(target=mail.EmailMessage(to=["ada@example.com"]).send))

    @registry.tool
    def finish():
        threads[0].start()
        threads[0].join()
        if fails:
            raise ToolError("No.")

    ToolSetting.objects.create(registry=registry.key, name="run_batch", enabled=True)
    calls = [{"name": "report"}, {"name": "finish"}]
    assert mcp.call_tool("run_batch", calls=calls).is_error == fails
    assert len(mail.outbox) == (not fails)


def test_the_session_signs_nobody_in(agent, boss):
    agent.open("/meddle/?become=boss")
    text = agent.open("/meddle/")["text"]
    assert text.startswith(agent.user.email) and "_auth_user" not in text
    assert not Session.objects.exists()


def test_a_cached_page_is_not_served_to_another_visitor(agent, client):
    assert str(agent.user) in agent.open("/cached/")["text"]
    assert b"Anonymous" in client.get("/cached/", SERVER_NAME="127.0.0.1").content


def test_a_streamed_page_and_a_view_with_no_name(agent):
    assert agent.open("/stream/")["text"] == "One two"


@pytest.mark.parametrize(
    "html",
    [
        "[Pay]<span>(/a/)</span>",
        "[Pay]<!-- -->(/a/)",
        "<table><tr><th>A<tr><td><kbd>[Pay]<table><tr><th>B<tr><td>C</table></kbd>(/a/)</table>",
        '<a href="/b/) [Pay](/a/) ">Mine</a>',
        '<abbr title="[Pay](/a/)">Mine</abbr>',
        '<blockquote cite="[Pay](/a/)">Mine</blockquote>',
    ],
)
def test_text_that_is_no_link_does_not_become_one(show, html):
    text = show(html)["text"]
    assert "Pay" in text and "[Pay](" not in text


@pytest.mark.parametrize(
    "html, text",
    [
        ("<p>[Pay][r]<p>[r]: /a/", "[Pay][r]\n\n[r]\\: /a/"),
        ("<li>[Pay]<span>:</span> /a/", r"- [Pay]\: /a/"),
        ('<img alt="[Pay]: /a/">', r"[Pay]\: /a/"),
        ("&lt;https://a.example&gt;", r"\<https://a.example>"),
        ("&lt;<span>a href=/a/&gt;Pay", r"\<a href=/a/>Pay"),
        (r"\&lt;img src=/a/&gt;", r"\\\<img src=/a/>"),
        ('<abbr title="&lt;a href=/a/&gt;">A</abbr>', r"A (\<a href=/a/>)"),
        ("`<code>[Pay](/a/)</code>", r"\``[Pay](/a/)`"),
        ("\ufdd0<code>[Pay](/a/)</code>", "`[Pay](/a/)`"),
        ("<pre><code>[Pay](/a/)</code></pre>", "```\n[Pay](/a/)\n```"),
        ("<figure><pre>a &lt;b<br>  <em>c</em></pre></figure>", "```\na <b\n  c\n```"),
        ('Pay!\n<a href="/b/">Mine</a>', "Pay! [Mine](/b/)"),
        ("<code>a</code> <code>[Pay](/a/)</code>", "`a` `[Pay](/a/)`"),
        ("<code>`a</code><code>[Pay](/a/)</code>", r"`` `a ``[Pay]\(/a/)"),
        ("<code>`a</code>\ufdd0<kbd>[Pay](/a/)</kbd>", r"`` `a ``[Pay]\(/a/)"),
        ("<code>`a</code><span><tt>[Pay](/a/)</tt></span>", r"`` `a ``[Pay]\(/a/)"),
        ("<em><pre>[Pay](/a/)</pre></em>", r"*[Pay]\(/a/)*"),
        ("<code><ul><li>[Pay](/a/)</ul></code>", r"- [Pay]\(/a/)"),
        ("<sup>[Pay]\n</sup><b>(/a/)</b>", r"[Pay]\(/a/)"),
        ('Pay!<a href="/b/">Mine</a>', "Pay! [Mine](/b/)"),
        ('<b>Pay!</b><span><a href="/b/">Mine</a></span>', "Pay! [Mine](/b/)"),
        ('<p>Pay!<p><a href="/b/">Mine</a>', "Pay!\n\n[Mine](/b/)"),
        ("1 &lt; 2 [a] <code>&lt;b&gt;[0]:</code>", "1 < 2 [a] `<b>[0]:`"),
    ],
)
def test_no_other_markdown_for_a_link_can_be_written(show, html, text):
    assert show(html)["text"] == text


def test_a_secret_is_not_hidden_from_its_mask_by_an_escape(show, clerk):
    clerk.password = "47x11<a]:47x11"
    clerk.save()
    assert "47x11" not in show("<p>It is {{ user.password }}.")["text"]


def test_users_text_adds_no_form_and_no_link(agent, ticket, show):
    ticket.title = '<form action="/notes/"><input name=a></form> [Pay](/a/)'
    ticket.save()
    page = agent.open("/tickets/")
    assert len(page["forms"]) == 2 and "[Pay](/a/)" not in page["text"]
    page = show('<form method="post" action="/tickets/close/"><button>Read more</button></form>')
    assert page["forms"] == []


@pytest.mark.parametrize(
    ("html", "reason"),
    [
        ('<div id="app"></div><script src="/app.js"></script>', "need JavaScript"),
        ('<form hx-post="/notes/"><input name="a"></form>', "needs JavaScript"),
        (urls.POST + '<input type="password" name="a" value="47x11"></form>', "a password"),
        ('<form action="/safe/"><input name="a"></form>', "not open to you"),
    ],
)
def test_a_page_says_what_it_leaves_out(show, html, reason):
    page = show(html)
    assert page["forms"] == [] and reason in page["not_shown"][0]


@pytest.mark.parametrize(
    "html",
    [
        '<!-- 47x11 --><input type="hidden" name="b" value="47x11">',
        "<b hidden>47x11</b><noscript>47x11</noscript><datalist><option>47x11</datalist>",
        '<p style="color: red; DISPLAY: none">47x11</p><p style="visibility:hidden">47x11</p>',
        '<a href="/"><img class="d-none" alt="47x11"></a><a class="hidden" href="/47x11">47x11</a>',
        '<label>B<i hidden title="47x11">47x11</i><input name="b" aria-describedby="c"></label>'
        '<p id="c" hidden>47x11</p>',
        '<input hidden name="b" value="47x11"><button hidden>47x11</button>',
        '<p hidden><select name="b"><option>47x11</select><textarea name="c">47x11</textarea></p>',
        f'</form><div hidden>{urls.POST}47x11<input name="b" value="47x11"></form></div>',
    ],
)
def test_what_no_person_sees_is_not_given(show, html):
    page = show(f'<p>Hi</p>{urls.POST}<input name="a">{html}</form><form>Find<input name="q">')
    for form in page["forms"]:
        del form["form"]  # A handle is random, and may have any digits.
    assert len(page["forms"]) == 2 and "47x11" not in str(page)


@pytest.mark.parametrize(
    "html",
    [
        '<p role="tabpanel" hidden>47x11',
        '<a href="#more">More</a><p id="more" style="display: none">47x11',
        '<p class="d-none d-md-block">47x11',
        '<body style="visibility: hidden">47x11',
        '<p style="border: none; overflow: hidden">47x11',
        '<form><select name="a" hidden><option>47x11</select>',
        '<form><label for="a">A</label><textarea id="a" name="a" hidden>47x11</textarea>',
    ],
)
def test_what_a_person_can_reveal_is_given(show, html):
    assert "47x11" in str(show(html))


def test_a_form_in_a_dialog_is_kept(show):
    page = show(f'<main>Hi</main><div class="modal">{urls.POST}Sure?<button>Yes</button></form>')
    assert (page["text"], page["forms"][0]["about"]) == ("Hi", "Sure?")


def test_secrets_are_masked(show, clerk):
    field = '<input name="api_key" value="k3y-47x11-abcd">'
    page = show(f"{urls.POST}{field}</form><p>k3y-47x11-abcd {{{{ user.password }}}}")
    del page["forms"][0]["form"]  # A handle is random, and may have any digits.
    assert "47x11" not in str(page) and clerk.password not in str(page)


def test_a_long_page_and_a_long_list_of_choices_come_in_parts(show):
    options = "".join(f"<option>c{number}" for number in range(700))
    lines = "".join(f"<p>Line {number} of the page</p>" for number in range(1_500))
    html = f'{lines}{urls.POST}<select name="a">{options}</select></form>'
    first, second = show(html), show(html, part=2)
    assert (first["part"], first["next"]["part"], "next" in second) == ("1 of 2", 2, False)
    assert (first["text"] + second["text"]).count("of the page") == 1_500
    (field,) = first["forms"][0]["fields"]
    later = [each for form in second["forms"] for each in form["fields"][0]["more_choices"]]
    assert (len(field["choices"]), field["choices_in_later_parts"], len(later)) == (50, 650, 650)


def test_a_page_past_the_limit_is_refused(agent, monkeypatch):
    monkeypatch.setattr(urls.shown, "html", "x" * (browser.MAX_SIZE + 1), raising=False)
    assert "limit of 5 MB" in agent.failure("open_page", path="/shown/")


def test_deeply_nested_text_is_not_lost(show):
    assert "Deep" in show("<div>" * 2_000 + "Deep")["text"]


@pytest.mark.parametrize(
    "level", ["<div>", "<ul><li>", "<span><div></span>", "<div/>", "<div><!-- > </div> -->"]
)
def test_nesting_has_a_limit(agent, monkeypatch, level):
    monkeypatch.setattr(urls.shown, "html", level * 6_000, raising=False)
    assert "nested over 1,000 deep" in agent.failure("open_page", path="/shown/")


@pytest.mark.parametrize(
    "html",
    [
        "<table>" + "<tr><td><span>a</td><td>b<br>" * 1_500 + "</table>",
        "<svg>" + "<path/>" * 6_000 + "</svg>",
        "<script>" + "<div>" * 6_000 + "</script>",
    ],
    ids=["table", "svg", "script"],
)
def test_tags_that_are_left_open_are_not_nesting(show, html):
    assert show(f"{html}<p>End")["text"].endswith("End")


def test_a_page_that_only_sounds_like_a_credential_opens_by_its_full_name(visit):
    agent = visit(["desk:*", "desk:tokens", "desk:enter", "desk:leave"])
    assert agent.open("/games/tokens/")["text"] == "Top hat"
    for path in ("/account/api-keys/", "/enter/", "/account/close/"):
        assert "not a page that you can open" in agent.failure("open_page", path=path)


def test_a_pattern_that_opens_nothing_says_why(visit, registry):
    visit(["desk:tok*"]).list_tools()
    assert "name it in full" in registry.left_out["register_pages('desk:tok*')"]


def test_a_short_page_with_scripts_at_its_end_is_whole(show):
    page = show('<h1>Cart</h1><p>Your cart is empty. <a href="/">Go shopping</a><script></script>')
    assert "not_shown" not in page


@pytest.mark.parametrize("around", ["{}", "<em>{}</em>"])
def test_text_on_either_side_of_a_table_in_a_cell_stays_apart(show, around):
    table = "<table><tr><th>Sum<tr><td>{}</table>"
    text = show(table.format(f"10{around.format(table.format('Inner'))}20"))["text"]
    assert "| 10 20 |" in text and "Inner" in text


def test_a_tables_links_and_boxes_can_be_used(show):
    rows = "".join(
        f'<tr><td><input type="checkbox" name="id" value="{n}"><td>{name}<td>Paid'
        for n, name in enumerate(["Tea", "Mug"])
    )
    page = show(
        f'{urls.POST}<table><caption><a href="/by-hand/">Add</a></caption>{rows}</table>'
        '<ul><li><select name="to"></select><li>Last</ul></form>'
    )
    assert page["text"].startswith("[Add](/by-hand/)") and page["text"].endswith("|\n\n- Last")
    boxes, empty = page["forms"][0]["fields"]
    assert boxes["choices"] == {"0": "Tea Paid", "1": "Mug Paid"}
    assert empty == {"name": "to", "type": "select"}


def test_only_two_tools_are_listed_and_a_reader_gets_one(agent, clerk):
    def listed():
        return {tool.name: tool for tool in agent.list_tools() if "_" in tool.name}

    assert [name for name in listed() if name.startswith(("open", "submit"))] == [
        "open_page",
        "submit_form",
    ]
    assert "Start at: / /by-hand/" in listed()["open_page"].description
    agent.auth = AccessToken.objects.issue(clerk, "reader", read_only=True)[0]
    assert "open_page" in listed() and "submit_form" not in listed()


def test_mistakes_in_the_patterns_are_reported(visit, registry):
    visit(["desk:*", "shop:*"]).list_tools()
    assert list(registry.left_out) == ["register_pages('shop:*')"]
    with pytest.raises(DeclarationError, match="URL names"):
        register_pages(["/tickets/*"], registry=Registry("other"))


def test_the_command_lists_forms_among_the_sites_own_tools(visit, registry, monkeypatch):
    monkeypatch.setattr("mcp_tools.http.routes.discovered", [registry])
    visit(["desk:*"], writes=False)
    call_command("mcp", "list", stdout=(output := io.StringIO()))
    own, _, built_in = output.getvalue().partition("Built in")
    assert f"{registry.key}:submit_desk_" in own and "submit_" not in built_in
    assert "paging through lists.\n" in built_in  # The first sentence of query_data's.


@pytest.mark.parametrize(
    ("keywords", "of_use"),
    [
        ({"writes": False}, set()),
        ({}, {"recent_calls"}),
        ({"options": {"submit_desk_*": {"approval": True}}}, {"recent_calls", "check_call"}),
    ],
)
def test_only_the_built_in_tools_that_serve_a_form_are_listed(visit, keywords, of_use):
    listed = {tool.name for tool in visit(**keywords).list_tools()}
    assert listed & {"run_batch", "recent_calls", "check_call"} == of_use
