"""A person opens an upload's link, and gives it a file."""

import hashlib
import json

import pytest
from playwright.sync_api import expect

pytestmark = pytest.mark.browser

DROP = """names => {
    const dataTransfer = new DataTransfer();
    names.forEach(name => dataTransfer.items.add(new File(["Tea"], name)));
    document.body.dispatchEvent(new DragEvent("drop", {dataTransfer, bubbles: true}));
}"""
TEA = hashlib.sha256(b"Tea").hexdigest()


@pytest.fixture(scope="module")
def server(sites):
    with sites(
        MORE_APPS=["tests.site.scans"],
        MORE_MIDDLEWARE=["tests.site.stand_ins.StrictPolicy"],
        MCP_TOOLS={"MAX_UPLOAD_SIZE": 1000},
    ) as site:
        yield site.serve()


@pytest.fixture
def ticket(server):
    return json.loads(server.client().text("request_upload", name="scan.pdf"))


def weighed(server, ticket):
    return server.client().text("weigh", scan={"upload": ticket["upload"]})


def test_a_person_is_told_of_each_slip_and_then_drops_the_file(page, server, ticket):
    page.goto(ticket["url"])
    for content, words in [(b"x" * 1001, "too large"), (b"", "The file is empty.")]:
        file = {"name": "a.txt", "mimeType": "text/plain", "buffer": content}
        page.get_by_label("Drop the file here").set_input_files(file)
        expect(page.locator("#problem")).to_contain_text(words)
    page.evaluate(DROP, ["a.txt", "b.txt"])
    expect(page.locator("#problem")).to_contain_text("takes one file")

    page.evaluate(DROP, [name := "<img src=x> é&a=+#.txt"])
    expect(page.locator("#done")).to_contain_text(f"{name} has arrived.")
    expect(page.locator("#drop")).to_be_hidden()
    assert weighed(server, ticket) == f"{name} {TEA}"
    page.reload()
    expect(page.locator("main")).to_contain_text("This link has been used.")


def test_a_page_of_another_origin_sends_it(page, server, ticket, callback):
    page.goto(callback)
    send = "url => fetch(url, {method: 'PUT', body: new Blob(['Tea'], {type: 'image/png'})})"
    assert page.evaluate(f"{send}.then(reply => reply.json())", ticket["url"])["size"] == 3
    assert weighed(server, ticket) == f"scan.pdf {TEA}"
