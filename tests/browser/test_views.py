"""The views of MCP Apps, in the official host bridge and under the default content policy."""

import hashlib
import json
from urllib.parse import urlsplit

import pytest
from playwright.sync_api import expect

from tests.browser.chat import Chat

pytestmark = pytest.mark.browser

MARKUP = "<img src=x onerror=alert(1)></script>"
MANY = """WITH RECURSIVE n(i) AS (SELECT 1 UNION ALL SELECT i + 1 FROM n WHERE i < 5000)
          SELECT i AS id, 'Row ' || i AS name, nullif(i % 4000, 1) * -0.5 AS amount FROM n"""


def select(columns, rows):
    return f"WITH t({columns}) AS (VALUES {rows}) SELECT * FROM t"


@pytest.fixture(scope="module")
def server(sites):
    with sites(MORE_APPS=["tests.site.views"], MCP_TOOLS={"MAX_UPLOAD_SIZE": 2**22}) as site:
        yield site.serve()


@pytest.fixture
def chat(page, server):
    chat = Chat(page, server.url, server.client().token)
    yield chat
    assert chat.strays == []


def test_a_projects_own_view_talks_to_the_host_and_follows_its_theme(chat):
    chat.show("count_from", start=6, theme="dark")
    expect(chat.view.locator("p")).to_have_text("For boss@example.com, from 6")
    chat.view.get_by_role("button", name="7").click()
    assert chat.asked("context")["content"] == [{"type": "text", "text": "It is at 8."}]
    expect(chat.view.locator("html")).to_have_css("color-scheme", "dark")
    theme = {"theme": "light", "styles": {"variables": {"--color-text-primary": "teal"}}}
    chat.page.evaluate("theme => bridge.setHostContext(theme)", theme)
    expect(chat.view.locator("html")).to_have_css("color-scheme", "light")
    expect(chat.view.locator("html")).to_have_css("--color-text-primary", "teal")
    assert chat.page.evaluate("bridge.teardownResource({})") == {}


def test_thousands_of_rows_are_sorted_by_keyboard_and_downloaded_whole(chat):
    result = chat.show("query_data", sql=MANY, show="table")
    assert len(result["content"][0]["text"]) < 500
    expect(chat.view.get_by_role("heading")).to_have_text("5,000 rows")
    first, rows = chat.view.locator("tbody tr:first-child td"), chat.view.locator("tbody tr")
    expect(first).to_have_text(["1", "Row 1", "\N{EN DASH}"])
    chat.view.get_by_role("region").evaluate("frame => frame.scrollTo(0, frame.scrollHeight)")
    expect(rows.nth(399)).to_contain_text("Row 400")
    amount = chat.view.get_by_role("button", name="amount")
    amount.press("Enter")
    expect(first).to_have_text(["3999", "Row 3999", "-1,999.50"])
    amount.press("Enter")
    expect(first).to_have_text(["4000", "Row 4000", "0.00"])
    expect(chat.view.locator("th").last).to_have_attribute("aria-sort", "descending")
    chat.view.get_by_role("button", name="Download CSV").click()
    lines = chat.asked("download")["contents"][0]["resource"]["text"].splitlines()
    assert (len(lines), lines[1], lines[-1]) == (5001, '4000,"Row 4000",0', '4001,"Row 4001",""')


def test_text_stays_text_and_the_download_is_the_file_that_the_tool_gives(chat):
    rows = f"""('{MARKUP}', 1), (' =1+1', -2.5), ('\uff0b1', NULL), ('Café; "a"
               b', 3), (NULL, 4)"""
    sql = select(f'"{MARKUP}", "@n"', rows)
    chat.show("query_data", sql=sql, show="bar")
    chat.view.get_by_role("application").press("Home")
    expect(chat.view.locator("#tip")).to_contain_text(MARKUP)
    expect(chat.view.get_by_role("heading")).to_have_text(f"@n by {MARKUP}")
    chat.view.get_by_role("button", name="Table").click()
    expect(chat.view.get_by_role("cell").first).to_have_text(MARKUP)
    expect(chat.view.locator("img")).to_have_count(0)
    chat.view.get_by_role("button", name="Download CSV").click()
    shown = chat.asked("download")["contents"][0]["resource"]["text"]
    chat.show("query_data", sql=sql, format="csv")
    chat.view.get_by_role("button", name="Download CSV").click()
    given = chat.asked("download")["contents"][0]["resource"]["text"]
    assert shown.removeprefix("\ufeff") == given.removeprefix("\ufeff")


def test_a_long_id_keeps_its_digits_and_a_host_that_saves_no_files_copies(chat):
    chat.show("query_data", sql=select("id", "(9007199254740993), (7)"), offers=())
    chat.view.get_by_role("button", name="id").click()
    expect(chat.view.get_by_role("cell")).to_have_text(["7", "9007199254740993"])
    chat.view.get_by_role("button", name="Copy CSV").click()
    expect(chat.view.get_by_role("status")).to_have_text("Copied.")
    copied = chat.page.evaluate("navigator.clipboard.readText()")
    assert copied.split() == ['"id"', "7", "9007199254740993"]


def test_numbers_sort_by_size_as_text_too_and_show_no_digits_that_they_lack(chat):
    rows = """('1.5', '€1,200.00', 'A-10', 1e300), ('-3', '€999.00', '9007199254740993', 2.5),
              ('1.25', '-€5.00', 'A-9', 9007199254740993), ('-20', NULL, '12', -1e-20)"""
    chat.show("query_data", sql=select("a, b, c, d", rows))
    for name, cells in {
        "a": ["-20", "-3", "1.25", "1.5"],
        "b": ["-€5.00", "€999.00", "€1,200.00", "\N{EN DASH}"],
        "c": ["12", "9007199254740993", "A-9", "A-10"],
        "d": ["-1E-20", "2.5000", "9,007,199,254,740,993.0000", "1E300"],
    }.items():
        chat.view.get_by_role("button", name=name, exact=True).click()
        expect(chat.view.locator(f"td:nth-child({'abcd'.index(name) + 1})")).to_have_text(cells)
    chat.show("query_data", sql=select("label, n", "('a', 9007199254740993)"), show="bar")
    expect(chat.view.locator(".value")).to_have_text("9,007,199,254,740,993")


def test_the_end_key_reaches_the_last_row(chat):
    chat.show("query_data", sql=f"{MANY} LIMIT 450")
    chat.view.get_by_role("region").press("End")
    expect(chat.view.locator("tbody tr").nth(449)).to_be_in_viewport()


def test_a_line_is_to_scale_for_each_kind_of_label(chat):
    for first, second, fourth in [
        ("2026-03-01 09", "2026-03-01 10", "2026-03-01 12"),
        ("2026/02/27", "2026/02/28", "2026/03/02"),
        ("09:30", "10:00", "11:00"),
        (1e-7, 2e-7, 4e-7),
    ]:
        rows = f"({fourth!r}, 1), (NULL, 9), ({first!r}, 2), ({second!r}, 3)"
        chat.show("query_data", sql=select("at, n", rows), show="line")
        expect(chat.view.locator("#notes")).to_contain_text("not on the line: 1")
        expect(dots := chat.view.locator("circle")).to_have_count(3)
        a, b, c = (float(each.get_attribute("cx")) for each in dots.all())
        assert c - b == pytest.approx(2 * (b - a), abs=1)


@pytest.mark.parametrize(("first", "second", "length"), [("b", "a", "width"), (1, 2, "height")])
def test_bars_are_to_scale_on_both_sides_of_zero(chat, first, second, length):
    rows = f"({first!r}, 30), ({second!r}, -10)"
    chat.show("query_data", sql=select("team, profit", rows), show="bar")
    expect(bars := chat.view.locator(".bar")).to_have_count(2)
    gain, loss = (each.bounding_box() for each in bars.all())
    assert gain[length] == pytest.approx(3 * loss[length], abs=1)
    if length == "width":
        assert loss["x"] + loss["width"] == pytest.approx(gain["x"], abs=1)
    else:
        assert gain["y"] + gain["height"] == pytest.approx(loss["y"], abs=1)


def test_a_line_runs_in_time_order_breaks_at_a_gap_and_is_read_by_keyboard(chat):
    rows = """('2026-03-05', 'tea', 4), ('2026-03-01', 'tea', 1), ('2026-03-02', 'tea', 2),
              ('2026-03-01', 'gear', 1200.5), ('2026-03-05', 'gear', 7)"""
    chat.show("query_data", sql=select("day, kind, net_sales", rows), show="line")
    expect(chat.view.get_by_role("heading")).to_have_text("Net sales by day")
    expect(chat.view.locator("#legend > span")).to_have_text(["tea", "gear"])
    expect(lines := chat.view.locator(".line")).to_have_count(2)
    assert [each.get_attribute("d").count("M") for each in lines.all()] == [1, 2]
    a, b, c = (each.bounding_box()["x"] for each in chat.view.locator("circle").all()[:3])
    assert c - b == pytest.approx(3 * (b - a), abs=2)
    chart, tip = chat.view.get_by_role("application"), chat.view.locator("#tip > *")
    chart.press("ArrowRight")
    expect(tip).to_have_text(["2026-03-01", "tea1.00", "gear1,200.50"])
    chart.press("ArrowRight")
    expect(tip).to_have_text(["2026-03-02", "tea2.00", "gear\N{EN DASH}"])
    chart.press("Escape")
    expect(tip).to_have_count(0)


@pytest.mark.parametrize("show", ["bar", "line"])
def test_odd_values_are_drawn_within_a_narrow_frame(chat, show):
    chat.page.set_viewport_size({"width": 320, "height": 700})
    complaints = []
    chat.page.on("console", lambda line: line.type == "error" and complaints.append(line.text))
    for rows in [
        "('2026-01-01', 0, NULL)",
        f"('{'long ' * 60}', -5, 1e18), (NULL, -7, 1e-9)",
        "(1, 1e-320, 1e300), (2, 2e-320, -1e300)",
        "(1, 0.1, 0.30000000000000004), (2, 0.1, 0.3)",
    ]:
        chat.show("query_data", sql=select("label, a, b", rows), show=show)
        expect(chat.view.locator("svg").first).to_be_visible()
        assert "NaN" not in chat.view.locator("#plots").inner_html()
        assert chat.view.locator("html").evaluate("root => root.scrollWidth") == 320
    assert complaints == []


def test_neither_a_part_nor_a_failure_passes_for_the_answer(chat):
    chat.show("query_data", sql=MANY, show="table", drops_meta=True)
    expect(chat.view.get_by_role("heading")).to_have_text("Only the first 5 of 5,000 rows")
    expect(chat.view.get_by_role("button", name="CSV")).to_be_hidden()
    assert "shown only the first 5 rows" in chat.asked("context")["content"][0]["text"]
    chat.show("query_data", sql="SELECT 'a', 1", show="bar", drops_meta=True)
    assert "as a table, and no chart" in chat.asked("context")["content"][0]["text"]
    chat.show("query_data", sql="SELECT 'a', 1 WHERE 0", show="bar")
    expect(chat.view.get_by_role("heading")).to_have_text("0 rows")
    chat.show("query_data", sql="SELECT nothing_here")
    expect(chat.view.get_by_role("status")).to_contain_text("There is no column")


def drop(chat, *sizes):
    chat.view.locator("#zone").evaluate(
        """(zone, [name, sizes]) => {
            const dataTransfer = new DataTransfer();
            for (const size of sizes) {
                const bytes = Uint8Array.from({ length: size }, (_, index) => index % 251);
                dataTransfer.items.add(new File([bytes], name));
            }
            zone.dispatchEvent(new DragEvent("drop", { dataTransfer, bubbles: true }));
        }""",
        ["<b>Café.pdf", sizes],
    )


def test_a_dropped_file_reaches_a_tool_though_the_view_may_connect_to_nothing(chat, server):
    ticket = chat.show("request_upload", name="scan.pdf")["structuredContent"]
    expect(chat.view.get_by_role("heading")).to_have_text("Drop scan.pdf here")
    for sizes, words in [([1, 1], "one file"), ([0], "empty"), ([5 << 20], "limit is 4 MB")]:
        drop(chat, *sizes)
        expect(chat.view.get_by_role("alert")).to_contain_text(words)
    drop(chat, size := 3_000_000)  # More than a request's body may be.
    file = {"upload": ticket["upload"]}
    assert chat.asked("message")["content"][0]["text"].endswith(json.dumps(file).replace(" ", ""))
    expect(chat.view.get_by_role("heading")).to_have_text("<b>Café.pdf")
    sent = (bytes(range(251)) * 12_000)[:size]
    given = server.client().text("checksum", file=file)
    assert given == f"<b>Café.pdf {hashlib.sha256(sent).hexdigest()}"


def test_a_file_is_chosen_by_keyboard_and_a_refusal_leaves_the_link(chat, server):
    ticket = chat.show("request_upload", name="scan.pdf")["structuredContent"]
    assert (
        server.client().but(path=urlsplit(ticket["url"]).path).post(b"1", method="PUT").status
        == 201
    )
    with chat.page.expect_file_chooser() as chooser:
        chat.view.get_by_role("button", name="Choose a file").press("Enter")
    chooser.value.set_files({"name": "a.txt", "mimeType": "text/plain", "buffer": b"Tea"})
    expect(chat.view.get_by_role("alert")).to_contain_text("not sent. This link has been used.")
    chat.view.get_by_role("button", name="in your browser").click()
    assert chat.asked("link") == {"url": ticket["url"]}
