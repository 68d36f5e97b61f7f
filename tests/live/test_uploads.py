"""Uploads through real servers, and from the disk of a client that is connected by stdio."""

import hashlib
import http.client
import json
from contextlib import closing
from urllib.parse import urlsplit

import pytest

from tests.live.test_stdio import serving
from tests.support.http import STATELESS, text_of

SCAN = bytes(range(256)) * 12_000  # Over Django's limit on a request's body.
SHA256 = hashlib.sha256(SCAN).hexdigest()


@pytest.fixture(scope="module")
def site(sites, tmp_path_factory):
    options = {"location": str(tmp_path_factory.mktemp("media"))}
    on_disk = {"BACKEND": "django.core.files.storage.FileSystemStorage", "OPTIONS": options}
    with sites(MORE_APPS=["tests.site.scans"], STORAGES={"default": on_disk}) as site:
        yield site


def connection_to(server):
    return closing(http.client.HTTPConnection("127.0.0.1", server.port, timeout=45))


@pytest.fixture(scope="module")
def asgi(site):
    return site.serve()


def test_the_router_refuses_a_large_body_before_it_is_sent(asgi):
    ticket = json.loads(asgi.client().text("request_upload", name="scan.pdf"))
    path, large = urlsplit(ticket["url"]).path, {"Content-Length": str(len(SCAN))}

    def status(method, path, headers, body=None):
        with connection_to(asgi) as connection:
            connection.request(method, path, body, headers)
            reply = connection.getresponse()
            assert reply.status == 201 or json.load(reply)["error"]
            return reply.status

    assert status("PUT", path, {"Content-Length": str(ticket["max_size"] + 1)}) == 413
    assert status("PUT", path, {"Transfer-Encoding": "chunked"}) == 411
    assert status("PUT", f"{path}x", large) == 404
    assert status("PUT", f"{path}?name=..", large) == 400
    assert status("POST", path, large) == 405
    assert status("PUT", path, {}, SCAN) == 201
    assert status("PUT", path, large) == 409
    # As urllib does, which reads nothing until it has sent everything.
    assert status("PUT", path, {"Connection": "close"}, SCAN * 8) == 409


def test_a_transfer_that_broke_off_is_made_again_and_used_on_another_worker(site, asgi):
    wsgi = site.serve("wsgi")
    for receiver, user in ((asgi, wsgi), (wsgi, asgi)):
        ticket = json.loads(user.client().text("request_upload", name="scan.pdf"))
        path = urlsplit(ticket["url"]).path
        with connection_to(receiver) as connection:
            connection.request("PUT", path, SCAN[:100], {"Content-Length": str(len(SCAN))})
        with connection_to(receiver) as connection:
            connection.request("PUT", path, SCAN)
            assert json.load(connection.getresponse())["size"] == len(SCAN)
        scan = {"upload": ticket["upload"]}
        assert user.client().text("weigh", scan=scan) == f"scan.pdf {SHA256}"


def test_over_stdio_it_takes_a_path_inside_the_clients_roots(site, tmp_path):
    shared, other, private = (tmp_path / name for name in ("my work", "other", "my work 2"))
    for folder in (shared, other, private):
        folder.mkdir()
        (folder / "both.pdf").write_bytes(b"Twice")
    (shared / "é 1.pdf").write_bytes(SCAN)
    (shared / "escape.pdf").symlink_to(private / "both.pdf")
    roots = {"roots": [{"uri": each.as_uri()} for each in (shared, other)]}

    with serving(site, STATELESS) as pipe:

        def call(tool, **arguments):
            params = {"name": tool, "arguments": arguments}
            pipe.send("tools/call", params)
            if questions := (result := pipe.read()["result"]).get("inputRequests"):
                replies = dict.fromkeys(questions, roots)
                params |= {"requestState": result["requestState"], "inputResponses": replies}
                pipe.send("tools/call", params)
                result = pipe.read()["result"]
            return text_of(result)

        def is_listed():
            pipe.send("tools/list")
            return "request_upload" in [tool["name"] for tool in pipe.read()["result"]["tools"]]

        pipe.client = pipe.client.but(capabilities={})
        assert not is_listed() and "shares no folders" in call("request_upload", name="é 1.pdf")
        pipe.client = pipe.client.but(capabilities={"roots": {}})
        assert is_listed()
        for name in (private / "both.pdf", "../my work 2/both.pdf", "escape.pdf", shared, "a\0b"):
            assert call("request_upload", name=str(name)).startswith("No file has this path")
        assert call("request_upload", name="both.pdf").startswith("Several files")
        file = shared / "é 1.pdf"
        for name in (f'"{file}"', file.as_uri(), file.name):
            receipt = json.loads(call("request_upload", name=name))
            assert (receipt["name"], receipt["size"]) == (file.name, len(SCAN))
        file.write_bytes(b"Changed")
        assert call("weigh", scan={"upload": receipt["upload"]}) == f"{file.name} {SHA256}"
