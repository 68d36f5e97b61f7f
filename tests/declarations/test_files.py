"""Responses and files as results."""

import base64
import gzip
import io
import uuid
from datetime import timedelta
from urllib.parse import parse_qs, urlsplit

import pytest
from asgiref.sync import async_to_sync
from django.contrib.auth.models import Permission
from django.core.files import File
from django.core.files.base import ContentFile
from django.core.files.storage import FileSystemStorage
from django.core.management import call_command
from django.http import FileResponse, HttpResponse, HttpResponseRedirect, StreamingHttpResponse
from django.urls import include, path
from django.utils import timezone
from mcp_types import CallToolResult
from oauth2_provider.models import Application, RefreshToken
from pydantic import BaseModel

from mcp_tools import Hint
from mcp_tools.models import AccessToken, StoredFile, ToolSetting
from mcp_tools.testing import MCPClient
from mcp_tools.urls import endpoint
from tests.oauth.conftest import AUTHENTICATORS, issue
from tests.site.desk.models import Member, Note, Ticket
from tests.support.http import OLDEST, InProcess, text_of
from tests.test_checks import urls

PAGE = b"<script>alert(1)</script>" * 10


@pytest.fixture(autouse=True)
def media(settings, configure, tmp_path):
    on_disk = {
        "BACKEND": "django.core.files.storage.FileSystemStorage",
        "OPTIONS": {"location": tmp_path},
    }
    settings.STORAGES = {**settings.STORAGES, "exports": on_disk}
    configure(MAX_EMBEDDED_FILE_SIZE=100, FILE_STORAGE="exports")
    return lambda: [each for each in tmp_path.rglob("*") if each.is_file()]


class Renaming(FileSystemStorage):
    """As some services do, it chooses each name itself, and cannot list them."""

    def get_available_name(self, name, max_length=None):
        return uuid.uuid4().hex

    def listdir(self, path):
        raise NotImplementedError


@pytest.fixture
def storage_is(settings, media):
    def choose(name):
        exports = {**settings.STORAGES["exports"], "BACKEND": f"{__name__}.{name}"}
        settings.STORAGES = {**settings.STORAGES, "exports": exports}

    return choose


def page():
    return FileResponse(io.BytesIO(PAGE), filename="é page.html")


@pytest.mark.parametrize(
    "make, expected",
    [
        (
            lambda: HttpResponse("é,b", "text/csv; charset=latin-1"),
            {"uri": "file:///file.csv", "mimeType": "text/csv", "text": "é,b"},
        ),
        (
            lambda: FileResponse(io.BytesIO(b"\xff"), as_attachment=True, filename="é 1.pdf"),
            {"uri": "file:///%C3%A9%201.pdf", "mimeType": "application/pdf", "blob": "/w=="},
        ),
        (
            lambda: StreamingHttpResponse(iter(["a", "b"]), content_type="text/plain"),
            {"uri": "file:///file.txt", "mimeType": "text/plain", "text": "ab"},
        ),
        (
            lambda: ContentFile("é", name="/srv/private/notes.txt"),
            {"uri": "file:///notes.txt", "mimeType": "text/plain", "text": "é"},
        ),
        (
            lambda: File(io.BytesIO(b"\xff"), name="not-really.txt"),
            {"uri": "file:///not-really.txt", "mimeType": "text/plain", "blob": "/w=="},
        ),
    ],
)
def test_a_small_file_is_embedded_with_its_name_and_type(returning, media, make, expected):
    value = make()
    assert returning(type(value), value)[1]["content"] == [
        {"type": "resource", "resource": expected}
    ]
    assert not media()


def test_files_come_from_async_tools_fields_lists_and_unions(declared, returning, mcp, clerk):
    class Row(BaseModel):
        name: str

    async def picture():
        return ["Here:", ContentFile(b"png", name="a.png")]

    declared(picture)
    caption, image = mcp.call_tool("it").content
    assert (caption.text, image.mime_type, base64.b64decode(image.data)) == (
        "Here:",
        "image/png",
        b"png",
    )
    Ticket.objects.create(owner=clerk).attachment.save("a.txt", ContentFile(b"abc"))
    _, result = returning(Row | File, Ticket.objects.get().attachment)
    assert result["content"][0]["resource"]["text"] == "abc"
    assert returning(Row | File, {"name": "a", "cost": 1})[1]["structuredContent"] == {"name": "a"}
    assert text_of(returning(..., Ticket().attachment)[1]) == "null"


def test_a_response_that_is_no_success_is_no_file(returning):
    _, result = returning(..., HttpResponse("<html>A whole page</html>", status=403))
    assert result["isError"] and text_of(result) == "403 Forbidden"
    assert text_of(returning(..., HttpResponseRedirect("/there"))[1]) == "See /there"


def test_a_refusal_keeps_its_own_words(returning):
    _, result = returning(..., HttpResponse("No such invoice", status=404))
    assert result["isError"] and text_of(result) == "404 No such invoice"
    _, result = returning(..., HttpResponse("KeyError at /", status=500))
    assert text_of(result) == "500 Internal Server Error"


def test_a_compressed_body_is_read_as_a_browser_would(returning):
    def csv(encoding):
        headers = {"Content-Encoding": encoding}
        return HttpResponse(gzip.compress(b"a,b"), "text/csv", headers=headers)

    assert returning(..., csv("gzip"))[1]["content"][0]["resource"]["text"] == "a,b"
    assert "Content-Encoding 'br'" in text_of(returning(..., csv("br"))[1])


@pytest.mark.parametrize("name", ["日本.csv", "é.csv", "日本" * 40 + ".csv"])
def test_a_link_keeps_a_handwritten_name_and_a_charset(returning, client, name):
    headers = {"Content-Disposition": f'attachment; filename="{name}"'}
    response = HttpResponse("é" * 101, "text/csv; charset=latin-1", headers=headers)
    (link,) = returning(..., response)[1]["content"]
    assert (link["name"], link["mimeType"]) == (name, "text/csv")
    assert client.get(link["uri"])["Content-Type"] == "text/csv; charset=latin-1"


def test_a_resource_or_a_prompt_may_be_a_file(registry, mcp):
    registry.resource("shop://page", page)
    registry.prompt(page)
    (contents,) = mcp.read_resource("shop://page").contents
    assert (contents.mime_type, contents.text) == ("text/html", PAGE.decode())
    assert mcp.get_prompt("page").messages[0].content.name == "é page.html"


def test_a_large_file_is_an_attachment_behind_a_link(declare, http, client, settings, media):
    declare(page)
    (link,) = CallToolResult.model_validate(http.call("page")).content
    assert (link.name, link.mime_type, link.size) == ("é page.html", "text/html", len(PAGE))
    assert link.uri.startswith("http://testserver/mcp/files/")
    settings.MIDDLEWARE = [
        *settings.MIDDLEWARE,
        "django.contrib.auth.middleware.LoginRequiredMiddleware",
    ]
    response = client.get(link.uri)
    assert response.getvalue() == PAGE
    assert response["Content-Disposition"] == "attachment; filename*=utf-8''%C3%A9%20page.html"
    assert (
        "sandbox" in response["Content-Security-Policy"] and "private" in response["Cache-Control"]
    )
    assert client.get(link.uri.replace("/files/", "/files/A")).status_code == 404
    (stored,) = media()
    assert not stored.suffix


@pytest.mark.parametrize(
    "end",
    [
        lambda: AccessToken.objects.get().revoke(),
        lambda: AccessToken.objects.update(expires_at=timezone.now()),
        lambda: AccessToken.objects.all().delete(),
        lambda: Member.objects.update(is_active=False),
        lambda: Member.objects.all().delete(),
        lambda: Member.objects.get().user_permissions.clear(),
        lambda: ToolSetting.objects.create(name="page", enabled=False),
        lambda: AccessToken.objects.update(tools=["other"]),
    ],
)
def test_a_link_ends_with_its_callers_access(declare, http, client, clerk, end):
    declare(page, permission="desk.view_note")
    clerk.user_permissions.add(Permission.objects.get(codename="view_note"))
    link = http.call("page")["content"][0]["uri"]
    assert client.get(link).getvalue() == PAGE
    end()
    assert client.get(link).status_code == 404


def test_a_prompts_link_ends_with_its_permission(registry, client, db):
    registry.prompt(page, permission="desk.view_note")
    user = Member.objects.make("ann", "view_note")
    link = MCPClient(user, registry=registry).get_prompt("page").messages[0].content.uri
    assert client.get(link).getvalue() == PAGE
    user.user_permissions.clear()
    assert client.get(link).status_code == 404


def test_a_link_outlives_a_refresh_but_not_its_client(declare, configure, client, clerk):
    configure(**AUTHENTICATORS)
    declare(page)
    app = Application.objects.create(name="Agent")
    token = issue(clerk, application=app, token="first")
    granted = {"user": clerk, "application": app, "token_family": uuid.uuid4()}
    refresh = RefreshToken.objects.create(token="a", access_token=token, **granted)
    link = InProcess(token="first").call("page")["content"][0]["uri"]
    type(token).objects.update(expires=timezone.now() - timedelta(seconds=1))
    assert client.get(link).status_code == 404
    refresh.revoke()
    successor = issue(clerk, application=app, source_refresh_token=refresh)
    RefreshToken.objects.create(token="b", access_token=successor, **granted)
    assert client.get(link).getvalue() == PAGE
    call_command("mcp", "revoke", clerk.email, "--all", stdout=io.StringIO())
    assert client.get(link).status_code == 404


def test_neither_a_link_nor_the_storage_says_whose_it_is(declare, http, clerk, tmp_path):
    declare(page)
    token = http.call("page")["content"][0]["uri"].rpartition("/")[2].partition(":")[0]
    texts = [each.read_bytes() for each in tmp_path.rglob("*") if each.is_file()]
    assert len(texts) == 1
    for text in (*texts, base64.urlsafe_b64decode(token + "==")):
        assert str(clerk.pk).encode() not in text and b"testserver" not in text


def test_under_asgi_it_is_streamed(returning, async_client):
    async def download(url):
        response = await async_client.get(url)
        return b"".join([chunk async for chunk in response.streaming_content])

    assert async_to_sync(download)(returning(..., page())[1]["content"][0]["uri"]) == PAGE


def test_a_link_expires_and_cleanup_removes_its_file(returning, client, media, storage_is):
    storage_is("Renaming")
    old = returning(..., page())[1]["content"][0]["uri"]
    StoredFile.objects.update(expires_at=timezone.now())
    new = returning(..., page())[1]["content"][0]["uri"]
    assert client.get(old).status_code == 404
    call_command("mcp", "cleanup", stdout=(output := io.StringIO()))
    assert "Deleted expired files: 1" in output.getvalue() and len(media()) == 1
    assert client.get(new).getvalue() == PAGE


@pytest.mark.parametrize(
    "patterns, start",
    [
        (endpoint("agents"), "/agents/files/"),
        ([path("v1/", include((endpoint(""), "api")))], "/v1/files/"),
    ],
)
def test_any_route_has_links(returning, settings, client, mcp, patterns, start):
    settings.ROOT_URLCONF, mcp.revision = urls(*patterns), OLDEST
    url = text_of(returning(..., page())[1]).partition("<")[2].partition(">")[0]
    assert urlsplit(url).path.startswith(start) and client.get(url).getvalue() == PAGE


def test_with_no_route_a_large_file_is_refused(returning, settings, media):
    settings.ROOT_URLCONF = urls()
    assert "routes no MCP endpoint" in text_of(returning(..., page())[1]) and not media()


def suspend_blue(get_response):
    def middleware(request):
        is_suspended = getattr(request.user, "team", "") == "blue"
        return HttpResponse(status=403) if is_suspended else get_response(request)

    return middleware


def test_a_link_ends_when_the_sites_middleware_refuses_its_user(declare, http, client, settings):
    settings.MIDDLEWARE = [*settings.MIDDLEWARE, f"{__name__}.suspend_blue"]
    declare(page)
    link = http.call("page")["content"][0]["uri"]
    assert client.get(link).getvalue() == PAGE
    Member.objects.update(team="blue")
    assert client.get(link).status_code == 404


def test_a_read_that_is_rolled_back_keeps_its_link(declare, http, client):
    @declare(annotations=Hint.READ_ONLY)
    def export():
        Note.objects.create(text="first use")
        return page()

    link, notice = http.call("export")["content"]
    assert "kept" in notice["text"] and not Note.objects.exists()
    assert client.get(link["uri"]).getvalue() == PAGE
    assert client.head(link["uri"])["Content-Length"] == str(len(PAGE))


def test_the_file_of_a_call_that_failed_is_cleaned_up(declare, http, media):
    @declare
    def export():
        return [page(), HttpResponse(headers={"Content-Encoding": "br"})]

    assert http.call("export")["isError"] and len(media()) == 1
    StoredFile.objects.update(expires_at=timezone.now())
    call_command("mcp", "cleanup", stdout=io.StringIO())
    assert not media() and not StoredFile.objects.exists()


@pytest.mark.parametrize("options, is_signed", [({}, True), ({"querystring_auth": False}, False)])
def test_s3_serves_the_file_itself_if_it_signs(returning, client, settings, options, is_signed):
    keys = {
        "access_key": "a",
        "secret_key": "b",
        "region_name": "here",
        "signature_version": "s3v4",
    }
    options = {**options, **keys, "bucket_name": "shop", "endpoint_url": "http://127.0.0.1:9"}
    exports = {"BACKEND": "tests.support.s3.InMemoryS3", "OPTIONS": options}
    settings.STORAGES = {**settings.STORAGES, "exports": exports}
    response = client.get(returning(..., page())[1]["content"][0]["uri"])
    if not is_signed:
        assert response.getvalue() == PAGE
        return
    query = parse_qs(urlsplit(response["Location"]).query)
    assert (query["X-Amz-Expires"], query["response-content-type"]) == (["60"], ["text/html"])
    assert query["response-content-disposition"][0].startswith("attachment; filename*=")
