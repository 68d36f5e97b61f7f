"""request_upload, its link, and the file arguments that take an upload."""

import gc
import hashlib
import io
import json
import shlex
from datetime import timedelta
from pathlib import Path
from urllib.parse import urlsplit

import ninja
import pytest
from django.contrib.admin import AdminSite, ModelAdmin
from django.contrib.admin.sites import all_sites
from django.core.files.storage import FileSystemStorage, storages
from django.core.files.uploadedfile import UploadedFile
from django.core.management import call_command
from django.test import Client
from django.urls import include, path
from django.utils import timezone
from ninja.security import django_auth

from mcp_tools import Context, Hint, Registry, ToolError
from mcp_tools.drf import register_viewset
from mcp_tools.modeladmin import register_admin
from mcp_tools.models import AccessToken, StoredFile, ToolCall, ToolSetting
from mcp_tools.ninja import register_ninja
from mcp_tools.pages import register_pages
from mcp_tools.testing import MCPClient
from mcp_tools.urls import endpoint
from tests.site.desk import api
from tests.site.desk.models import Member, Ticket
from tests.stored.conftest import start
from tests.support.http import text_of
from tests.test_checks import urls

SCAN = bytes(range(256)) * 600  # Several chunks.
SHA256 = hashlib.sha256(SCAN).hexdigest()


class Unreliable(FileSystemStorage):
    is_down = False

    def _save(self, name, content):
        name = super()._save(name, content)
        if Unreliable.is_down:
            raise OSError("The storage is down.")
        return name


@pytest.fixture(autouse=True)
def stored(settings, tmp_path):
    """Gives the names of the files in a folder of the storage."""
    on_disk = {"BACKEND": f"{__name__}.Unreliable", "OPTIONS": {"location": tmp_path / "media"}}
    settings.STORAGES = {**settings.STORAGES, "default": on_disk}
    settings.FILE_UPLOAD_TEMP_DIR = tmp_path
    settings.FILE_UPLOAD_MAX_MEMORY_SIZE = settings.DATA_UPLOAD_MAX_MEMORY_SIZE = 10_000

    def stored(folder="media/mcp_tools_files"):
        return sorted(each.name for each in (tmp_path / folder).glob("*") if each.is_file())

    return stored


def weigh(scan: UploadedFile) -> list:
    return [scan.name, scan.content_type, scan.size, hashlib.sha256(scan.read()).hexdigest()]


def attach(scan: UploadedFile, ctx: Context, fail: bool = False) -> str:
    ticket = Ticket.objects.create(owner=ctx.user, title="Scan", attachment=scan)
    if fail:
        raise ToolError("Not today.")
    return ticket.attachment.name


@pytest.fixture
def mcp(mcp, registry):
    registry.tool(weigh, annotations=Hint.READ_ONLY)
    return mcp


def value(result):
    assert not result.is_error, text_of(result)
    return json.loads(text_of(result))


def failure(result):
    assert result.is_error
    return text_of(result)


def link(mcp, name="scan.pdf"):
    return value(mcp.call_tool("request_upload", name=name))


def send(ticket, body=SCAN, query="", method="PUT", **meta):
    browser = Client(enforce_csrf_checks=True, HTTP_HOST="localhost")
    return browser.generic(method, urlsplit(ticket["url"]).path + query, body, **meta)


def uploaded(mcp, name="scan.pdf", body=SCAN):
    reply = send(ticket := link(mcp, name), body)
    assert reply.status_code == 201, reply.content
    return {"upload": ticket["upload"]}


def expire():
    StoredFile.objects.update(expires_at=timezone.now() - timedelta(seconds=1))


def clean_up():
    call_command("mcp", "cleanup", stdout=io.StringIO())


def attachments():
    return [
        each.attachment.storage.open(each.attachment.name).read() for each in Ticket.objects.all()
    ]


# The link


def test_a_file_goes_up_once_and_reaches_a_function(mcp, stored):
    ticket = link(mcp, "/home/ana/my scan.pdf")
    assert shlex.split(ticket["command"])[-3:] == ["-T", "/home/ana/my scan.pdf", ticket["url"]]
    scan = {"upload": ticket["upload"]}
    assert "- scan: The file has not arrived" in failure(mcp.call_tool("weigh", scan=scan))

    reply = send(ticket)
    arrived = {"name": "my scan.pdf", "size": len(SCAN)}
    assert (reply.status_code, reply.json()) == (201, arrived)
    assert send(ticket, b"other").status_code == send(ticket, method="GET").status_code == 409
    (name,) = stored()
    assert name.isalnum() and name not in ticket["url"]

    result = mcp.call_tool("weigh", scan=scan)
    assert value(result) == ["my scan.pdf", "application/pdf", len(SCAN), SHA256]
    note = result.content[-1].resource
    assert json.loads(note.text) == {"uploads": [{**arrived, "sha256": SHA256}]}
    assert value(mcp.call_tool("weigh", scan={**scan, "name": "b.png"}))[:2] == [
        "b.png",
        "image/png",
    ]
    assert not stored(".")  # No temporary file is left.
    assert ticket["url"][-20:] not in str(list(ToolCall.objects.values()))


def test_a_link_is_signed_and_ends_with_its_time_its_token_and_its_tool(mcp, registry, clerk):
    mcp.auth = token = AccessToken.objects.issue(clerk, "laptop")[0]
    first, second = link(mcp), link(mcp)
    for url in (first["url"][:-1], first["url"].replace(first["upload"], second["upload"])):
        assert send({"url": url}).status_code == 404

    switch = ToolSetting.objects.create(registry=registry.key, name="weigh", enabled=False)
    assert send(first).status_code == 404
    switch.delete()
    assert send(first).status_code == 201
    AccessToken.objects.filter(pk=token.pk).update(revoked_at=timezone.now())
    assert send(second).status_code == send(second, method="GET").status_code == 404

    mcp.auth = None
    third = link(mcp)
    expire()
    assert "expired" in send(third).json()["error"]


def test_an_anonymous_callers_id_cannot_be_guessed(mcp, registry, configure):
    configure(ALLOW_ANONYMOUS=True)
    stranger = MCPClient(registry=registry)
    scan = uploaded(stranger)
    assert len(scan["upload"].removeprefix("upload_")) == 32
    assert value(stranger.call_tool("weigh", scan=scan))[-1] == SHA256
    assert "no such upload" in failure(mcp.call_tool("weigh", scan=scan))


def test_a_refused_transfer_leaves_nothing_and_the_link_still_works(mcp, configure, stored, caplog):
    configure(MAX_UPLOAD_SIZE=len(SCAN))
    ticket = link(mcp)
    assert ticket["max_size"] == len(SCAN)
    for status, words, options in [
        (413, "MAX_UPLOAD_SIZE", {"body": SCAN + b"!"}),
        (400, "empty", {"body": b"", "CONTENT_LENGTH": "0"}),
        (400, "Only 3 of 9", {"CONTENT_LENGTH": "9", "wsgi.input": io.BytesIO(b"abc")}),
        (400, "needs a name", {"query": "?name=a%00.pdf"}),
        (411, "Content-Length", {"CONTENT_LENGTH": ""}),
        (411, "Content-Length", {"HTTP_TRANSFER_ENCODING": "chunked"}),
        (405, "curl -T", {"method": "POST"}),
        (415, "as it is", {"content_type": "multipart/form-data; boundary=x"}),
        (415, "as it is", {"HTTP_CONTENT_ENCODING": "gzip"}),
        (415, "whole file", {"HTTP_CONTENT_RANGE": "bytes 0-9/20"}),
    ]:
        reply = send(ticket, **options)
        assert reply.status_code == status and words in reply.json()["error"]
    with pytest.MonkeyPatch.context() as patch:
        patch.setattr(Unreliable, "is_down", True)
        assert send(ticket).status_code == 503
    assert "The storage is down." in caplog.text and ticket["url"][-20:] not in caplog.text
    assert not stored() and not stored(".")
    assert send(ticket, query="?name=own.png").json()["name"] == "own.png"


def test_a_refused_body_is_read_only_if_it_is_on_its_way_and_within_the_limit(mcp, configure):
    configure(MAX_UPLOAD_SIZE=9)
    for size, headers, read in [(9, {}, 9), (10, {}, 0), (9, {"HTTP_EXPECT": "100-continue"}, 0)]:
        body = {"CONTENT_LENGTH": str(size), "wsgi.input": io.BytesIO(SCAN), **headers}
        assert send({"url": link(mcp)["url"][:-1]}, **body).status_code == 404
        assert body["wsgi.input"].tell() == read


def test_of_two_senders_the_first_to_finish_has_the_link(mcp, stored):
    ticket = link(mcp)

    class Overtaken(io.BytesIO):
        def read(self, size):
            assert send(ticket).status_code == 201
            return super().read(size)

    slow = {"CONTENT_LENGTH": "4", "wsgi.input": Overtaken(b"slow")}
    assert send(ticket, **slow).status_code == 409 and len(stored()) == 1
    assert value(mcp.call_tool("weigh", scan={"upload": ticket["upload"]}))[3] == SHA256


def test_any_origin_may_send_and_the_page_shows_names_as_text(mcp, settings):
    login_required = "django.contrib.auth.middleware.LoginRequiredMiddleware"
    settings.MIDDLEWARE = [*settings.MIDDLEWARE, login_required]
    ticket = link(mcp, "<img src=x>.pdf")
    page = send(ticket, b"", method="GET")
    assert "&lt;img src=x&gt;.pdf" in page.text and "clerk@example.com" in page.text
    assert "no-store" in page["Cache-Control"] and page["Referrer-Policy"] == "no-referrer"
    preflight = send(ticket, b"", method="OPTIONS", HTTP_ORIGIN="null")
    assert "PUT" in preflight["Access-Control-Allow-Methods"]
    replies = [preflight, send(ticket, HTTP_ORIGIN="null"), send(ticket, HTTP_ORIGIN="null")]
    assert [(each.status_code, each["Access-Control-Allow-Origin"]) for each in replies] == [
        (204, "*"),
        (201, "*"),
        (409, "*"),
    ]


def test_django_cors_headers_lets_a_preflight_through_for_a_link_alone(mcp, settings):
    settings.INSTALLED_APPS = [*settings.INSTALLED_APPS, "corsheaders"]
    settings.MIDDLEWARE = ["corsheaders.middleware.CorsMiddleware", *settings.MIDDLEWARE]
    settings.ROOT_URLCONF = urls(*endpoint("mcp"))
    asking = {"HTTP_ORIGIN": "null", "HTTP_ACCESS_CONTROL_REQUEST_METHOD": "PUT"}
    url = link(mcp)["url"]
    replies = [send({"url": each}, b"", method="OPTIONS", **asking) for each in (url, url[:-1])]
    assert [each.get("Access-Control-Allow-Origin") for each in replies] == ["null", None]


@pytest.mark.parametrize(
    "typed, name, path",
    [
        (' "C:\\My files\\a b.pdf" ', "a b.pdf", "C:\\My files\\a b.pdf"),
        ("\u202a/tmp/cafe\u0301.pdf\n", "café.pdf", "/tmp/cafe\u0301.pdf"),
        ("file:///tmp/a%20b.pdf", "a b.pdf", "/tmp/a b.pdf"),
        ("../it's $(id) [1].pdf", "it's $(id) [1].pdf", "../it's $(id) [1].pdf"),
        ("-", "-", "./-"),
    ],
)
def test_a_name_is_read_as_people_paste_it(mcp, typed, name, path):
    ticket = link(mcp, typed)
    assert (ticket["name"], shlex.split(ticket["command"])[-2]) == (name, path)
    assert value(mcp.call_tool("weigh", scan={"name": typed, "text": "a"}))[0] == name


def test_what_is_no_name_and_no_upload_is_refused(mcp):
    for name in ["", " ", "folder/", "..", "a\nb.pdf", "a\u202efdp.exe", "a" * 252 + ".pdf"]:
        assert "name" in failure(mcp.call_tool("request_upload", name=name))
    scan = uploaded(mcp)
    for sent, words in [
        ({"upload": "scan.pdf"}, "an id from request_upload"),
        ({"upload": f"upload_{'0' * 12}"}, "no such upload"),
        ({**scan, "name": "a.txt", "text": "Tea"}, "A file is"),
        ({}, "A file is"),
        ("https://example.com/scan.pdf", "A file is"),
    ]:
        assert words in failure(mcp.call_tool("weigh", scan=sent))
    padded = {"upload": f" {scan['upload'].upper()}\n", "name": "", "text": "", "content": None}
    for sent in (padded, json.dumps(scan)):
        assert value(mcp.call_tool("weigh", scan=sent))[::3] == ["scan.pdf", SHA256]


# Whose it is, and for how long


def test_it_is_offered_only_to_those_with_a_tool_that_takes_a_file(mcp, clerk, boss):
    other = Registry("other")
    assert other.find_tool("request_upload") is None
    other.tool(attach, permission="desk.add_ticket")
    allowed, refused = (MCPClient(user, registry=other) for user in (boss, clerk))
    assert [tool.name for tool in allowed.list_tools()] == ["attach", "request_upload"]
    assert refused.list_tools() == []
    assert "takes a file" in failure(refused.call_tool("request_upload", name="a.pdf"))
    assert "no such upload" in failure(allowed.call_tool("attach", scan=uploaded(mcp)))

    mcp.auth = allowed.auth = AccessToken.objects.issue(clerk, "reader", read_only=True)[0]
    assert value(mcp.call_tool("weigh", scan=uploaded(mcp)))[3] == SHA256
    assert allowed.list_tools() == []


def test_a_users_total_is_limited_and_used_uploads_make_room(
    mcp, registry, configure, stored, boss
):
    configure(MAX_UPLOAD_BYTES_PER_USER=25)
    registry.tool(attach)
    first, second = uploaded(mcp, body=b"1" * 10), uploaded(mcp, body=b"2" * 10)
    mcp.call_tool("attach", scan=first, fail=True)
    ticket = link(mcp)
    assert ticket["max_size"] == 5 and "room for 5" in send(ticket, b"3" * 10).json()["error"]
    uploaded(MCPClient(boss, registry=registry), body=b"4" * 25)

    assert not mcp.call_tool("attach", scan=second).is_error
    assert send(ticket, b"3" * 10).status_code == 201 and len(stored()) == 3
    assert "no such upload" in failure(mcp.call_tool("weigh", scan=second))
    assert value(mcp.call_tool("weigh", scan=first))[2] == 10 and attachments() == [b"2" * 10]


def test_it_survives_a_failure_a_question_and_a_rehearsal_until_cleanup(mcp, registry, stored):
    registry.tool(attach, confirm=True, rehearse=True)
    scan = uploaded(mcp)
    link(mcp)
    StoredFile.objects.update(expires_at=(soon := timezone.now() + timedelta(minutes=5)))
    assert "Not today" in failure(mcp.call_tool("attach", scan=scan, fail=True))
    assert StoredFile.objects.get(pk=scan["upload"]).expires_at > soon

    mcp.answers = [True]
    assert text_of(mcp.call_tool("attach", scan=scan)) == "scan.pdf"
    assert f'{scan["upload"]} is "scan.pdf", of 153,600 bytes.' in mcp.questions[0]["message"]
    assert attachments() == [SCAN] and stored("media") == ["scan.pdf"]

    expire()
    assert "expired" in failure(mcp.call_tool("weigh", scan=scan))
    clean_up()
    assert not stored() and not StoredFile.objects.exists() and attachments() == [SCAN]


def test_s3_takes_and_gives_it_in_flat_memory_and_keeps_its_own_options(mcp, settings, monkeypatch):
    settings.STORAGES = {**settings.STORAGES, "default": {"BACKEND": "tests.support.s3.InMemoryS3"}}
    s3, used = storages["default"], []

    def noting(method):
        return lambda self, *args: used.append(self) or method(self, *args)

    for name in ("_save", "_open"):
        monkeypatch.setattr(type(s3), name, noting(getattr(type(s3), name)))
    assert value(mcp.call_tool("weigh", scan=uploaded(mcp)))[-1] == SHA256
    options = [(each.max_memory_size, each.transfer_config.use_threads) for each in (*used, s3)]
    assert options[-1] == (0, True) and set(options[:-1]) == {(1_000_000, False)}


def test_an_upload_that_the_storage_has_changed_or_lost_is_refused(mcp, stored, tmp_path):
    scan = uploaded(mcp)
    file = tmp_path / "media/mcp_tools_files" / stored()[0]
    for damage in (lambda: file.write_bytes(SCAN[::-1]), file.unlink):
        damage()
        assert "Send the file again" in failure(mcp.call_tool("weigh", scan=scan))


def test_it_waits_with_its_call_and_the_approver_can_open_it(mcp, registry, boss, client, stored):
    registry.tool(attach, approval=True)
    scan, other = uploaded(mcp, "<b>.html"), uploaded(mcp, body=b"other")
    call_id = start(mcp, "attach", scan=json.dumps(scan))
    page = f"/admin/mcp_tools/approval/{call_id}/"
    address = f"{page}uploads/{scan['upload']}/"
    client.force_login(Member.objects.make("judge", "approve_call", is_staff=True))
    assert client.get(f"{page}uploads/{other['upload']}/").status_code == 404
    expire()
    clean_up()

    shown = client.get(f"{page}change/").text
    assert address in shown and "&lt;b&gt;.html" in shown and SHA256 in shown
    file = client.get(address)
    assert file.getvalue() == SCAN and file["Content-Disposition"].startswith("attachment")
    assert "sandbox" in file["Content-Security-Policy"]
    client.force_login(Member.objects.make("onlooker", "view_storedcall", is_staff=True))
    assert client.get(address).status_code == 403
    assert address not in client.get(f"{page}change/").text

    MCPClient(boss).approve(call_id)
    assert not mcp.finish(call_id).is_error and attachments() == [SCAN]
    expire()
    clean_up()
    assert not stored()


def test_the_command_shows_an_approver_each_file_and_where_it_is(mcp, registry):
    registry.tool(attach, approval=True)
    start(mcp, "attach", scan=(scan := uploaded(mcp)))
    call_command("mcp", "pending", "--json", stdout=(data := io.StringIO()))
    (file,) = json.loads(data.getvalue())[0]["uploads"]
    assert Path(place := file.pop("path")).read_bytes() == SCAN
    assert file == {**scan, "name": "scan.pdf", "size": len(SCAN), "sha256": SHA256}
    call_command("mcp", "pending", stdout=(text := io.StringIO()))
    assert text.getvalue().splitlines()[-4:] == [
        f"  {scan['upload']} is:",
        '  | "scan.pdf", of 153,600 bytes',
        f"  | SHA-256 {SHA256}",
        f"  | Kept at {place}",
    ]


# Each kind of tool


def test_async_and_background_functions_take_lists_and_blanks(mcp, registry):
    async def sizes(scans: list[UploadedFile], cover: UploadedFile | None = None) -> list:
        return [len(each.read()) for each in scans] + [cover]

    registry.tool(sizes)
    registry.tool(sizes, name="later", background=True)
    scans = [uploaded(mcp), {"name": "a.txt", "text": "Tea"}, uploaded(mcp, body=b"ab")]
    assert value(mcp.call_tool("sizes", scans=scans, cover="")) == [len(SCAN), 3, 2, None]
    call_id = start(mcp, "later", scans=scans)
    expire()
    assert value(mcp.finish(call_id)) == [len(SCAN), 3, 2, None]


@pytest.fixture
def office(registry, settings, boss):
    site = AdminSite(name="office")
    all_sites.discard(site)
    site.register(Ticket, type("Admin", (ModelAdmin,), {"fields": ["owner", "attachment"]}))
    settings.ROOT_URLCONF = urls(path("office/", site.urls), path("", include("tests.site.urls")))
    register_admin(site, writes=True, registry=registry)
    register_viewset(api.TicketViewSet, "ticket", registry=registry)
    return MCPClient(boss, registry=registry)


def test_admin_and_api_tools_take_it_and_say_what_they_got(office, boss, stored):
    scan = uploaded(office)
    receipt = {"name": "scan.pdf", "size": len(SCAN), "sha256": SHA256}
    for result in (
        office.call_tool("add_desk_ticket", owner=boss.pk, attachment=scan),
        office.call_tool("create_ticket", title="Scan", attachment=scan),
    ):
        assert value(result)["uploads"] == result.structured_content["uploads"] == [receipt]
    assert attachments() == [SCAN, SCAN] and not stored(".")


def test_no_temporary_copy_waits_for_the_collector(office, boss, settings, stored, request):
    in_memory = {"BACKEND": "django.core.files.storage.InMemoryStorage"}  # It moves no file.
    settings.STORAGES = {**settings.STORAGES, "default": in_memory}
    gc.disable()
    request.addfinalizer(gc.enable)
    value(office.call_tool("add_desk_ticket", owner=boss.pk, attachment=uploaded(office)))
    value(office.call_tool("create_ticket", title="Scan", attachment=uploaded(office)))
    failure(office.call_tool("add_desk_ticket", owner=0, attachment=uploaded(office)))
    assert attachments() == [SCAN, SCAN] and not stored(".")


def test_a_ninja_operation_takes_it(registry, settings, clerk):
    api = ninja.NinjaAPI(auth=django_auth, urls_namespace="uploads")

    @api.post("/scans")
    def add_scan(request, scan: ninja.File[ninja.UploadedFile]):
        return {"weight": weigh(scan)}

    settings.ROOT_URLCONF = urls(path("api/", api.urls), *endpoint("mcp"))
    register_ninja(api, writes=True, registry=registry)
    mcp = MCPClient(clerk, registry=registry)
    assert "request_upload" in [tool.name for tool in mcp.list_tools()]
    result = value(mcp.call_tool("add_scan", scan=uploaded(mcp)))
    assert result["weight"] == ["scan.pdf", "application/pdf", len(SCAN), SHA256]
    assert result["uploads"][0]["sha256"] == SHA256


@pytest.mark.parametrize("approval", [False, True])
def test_a_pages_form_takes_it(registry, settings, clerk, boss, client, approval):
    settings.ROOT_URLCONF = "tests.pages.urls"
    register_pages(
        "*", writes=True, options={"submit_*": {"approval": approval}}, registry=registry
    )
    ticket = Ticket.objects.create(team=clerk.team, owner=clerk, title="Leak")
    mcp = MCPClient(clerk, registry=registry)
    assert "request_upload" in [tool.name for tool in mcp.list_tools()]
    form = value(mcp.call_tool("open_page", path=f"/tickets/{ticket.pk}/"))["forms"][0]["form"]
    scan = uploaded(mcp)
    result = mcp.call_tool("submit_form", form=form, values={"attachment": scan})
    if approval:
        call_id = value(result)["call_id"]
        client.force_login(boss)
        address = f"/admin/mcp_tools/approval/{call_id}/uploads/{scan['upload']}/"
        assert client.get(address).getvalue() == SCAN
        MCPClient(boss).approve(call_id)
        result = mcp.finish(call_id)
    assert value(result)["uploads"][0]["sha256"] == SHA256 and attachments() == [SCAN]


def test_under_the_search_listing_it_is_pinned_beside_a_model_with_a_file(office, configure):
    configure(LISTING="search")
    assert "request_upload" in [tool.name for tool in office.list_tools()]
    arguments = {"title": "Scan", "attachment": uploaded(office)}
    value(office.call_tool("call_write_tool", name="create_ticket", arguments=arguments))
    assert attachments() == [SCAN]


def test_a_batch_takes_them_and_they_outlast_its_failure_and_its_undo(office, registry, stored):
    requests = {"name": "request_upload", "rows": [{"name": "a.pdf"}, {"name": "b.pdf"}]}
    tickets = list(value(office.call_tool("run_batch", requests))["results"].values())
    rows = [{"title": "Scan", "attachment": {"upload": each["upload"]}} for each in tickets]
    batch = {"name": "create_ticket", "rows": rows}
    send(tickets[0])
    assert "has not arrived" in failure(office.call_tool("run_batch", batch))
    assert not stored("media")
    send(tickets[1], b"b")
    result = value(office.call_tool("run_batch", batch))
    assert [each["size"] for each in result["uploads"]] == [len(SCAN), 1]

    ToolSetting.objects.create(registry=registry.key, name="undo_call", enabled=True)
    call = value(office.call_tool("recent_calls"))["calls"][0]
    assert {each["model"] for each in call["changes"]} == {"desk.Ticket"}
    value(office.call_tool("undo_call", id=call["id"]))
    assert attachments() == []
    value(office.call_tool("run_batch", batch))
    assert attachments() == [SCAN, b"b"]


def test_a_stored_batch_cannot_use_what_arrived_after_it_was_made(office, registry):
    registry.tool(attach, background=True)
    ticket = link(office)
    call_id = start(
        office, "run_batch", name="attach", rows=[{"scan": {"upload": ticket["upload"]}}]
    )
    send(ticket)
    assert "when the call was made" in failure(office.finish(call_id)) and attachments() == []
