"""A file that is dropped on a view, in a client that is connected by stdio."""

import hashlib
import json

from tests.declarations.test_views import SHOWS_VIEWS
from tests.live.test_stdio import serving
from tests.support.http import STATELESS, text_of


def test_over_stdio_a_client_with_no_roots_can_drop_a_file(sites):
    with sites(MORE_APPS=["tests.site.views"]) as site, serving(site, STATELESS) as pipe:
        pipe.client = pipe.client.but(capabilities=SHOWS_VIEWS)

        def call(tool, /, **arguments):
            pipe.start(tool, **arguments)
            return text_of(pipe.read()["result"])

        upload = json.loads(call("request_upload", name="a.txt"))["upload"]
        part = {"attempt": "0" * 8, "name": "b.txt", "size": 3, "index": 0, "content": "VGVh"}
        call("send_upload_part", upload=upload, **part)
        given = call("checksum", file={"upload": upload})
        assert given == f"b.txt {hashlib.sha256(b'Tea').hexdigest()}"
