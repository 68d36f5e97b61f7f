"""query_data and describe_data: the SQL, its errors and limits, and each list's own rules."""

import csv
import datetime
import io
import threading
from contextlib import suppress
from decimal import Decimal

import pytest
from django.contrib import admin
from django.db import connection
from django.urls import path
from django.utils import timezone

from mcp_tools import Registry
from mcp_tools.calls.state import Stop
from mcp_tools.checks.declarations import estimate_tokens
from mcp_tools.models import AccessToken, ToolCall, ToolSetting
from mcp_tools.sources import queries, sql
from mcp_tools.testing import MCPClient
from mcp_tools.urls import endpoint
from tests.modeladmin.library.admin import site
from tests.modeladmin.library.models import Author, Book
from tests.site.desk.models import Member
from tests.support.http import text_of
from tests.test_checks import urls

COUNT = "SELECT count(*) FROM library_book"
ENDLESS = "WITH RECURSIVE n(i) AS (SELECT 1 UNION ALL SELECT i + 1 FROM n) SELECT max(i) FROM n"


class Books(admin.ModelAdmin):
    list_display = ["name", "price", "tag", "listed_at"]
    fields = ["author", "state"]
    list_filter = ["state"]

    def tag(self, book):
        return f"€{book.price}"


@pytest.fixture
def shop(serve):
    return serve({Book: Books, Author: admin.ModelAdmin})


def rows_of(client, text, **more):
    return client.value("query_data", sql=text, **more)["rows"]


def test_the_outline_has_types_relations_and_codes(shop):
    outline = shop.value("describe_data")
    assert (outline["user"], outline["time_zone"]) == ("boss", "Europe/Lisbon")
    assert outline["tables"]["library_book"] == {
        "id": "integer",
        "name": "text",
        "price": "decimal",
        "tag": "text",
        "listed_at": "datetime",
        "author_id": "integer, joins library_author",
        "author": "text",
        "state": "text: 'in' On the shelf, 'out' Out",
    }


def test_the_tools_are_brief_and_only_for_those_with_a_list(shop, agent):
    tools = [each for each in shop.request("tools/list")["tools"] if "_data" in each["name"]]
    assert len(tools) == 2
    assert sum(map(estimate_tokens, tools)) <= 500
    assert "query_data" not in agent("porter", registry=shop.registry).tools()


def test_they_start_off_beside_hand_written_tools_alone(boss):
    registry = Registry("own")
    registry.tool(lambda: 1, name="one")
    assert not registry.built_ins["query_data"].enabled
    assert [each.name for each in MCPClient(boss.user, registry=registry).list_tools()] == ["one"]


def test_money_is_exact_in_results_and_in_conditions(shop):
    Book.objects.update(price=Decimal("0.10"))
    Book.objects.filter(pk=104).delete()
    text = """SELECT sum(price), sum(price * 3) FILTER (WHERE id > 101), sum(id), total(price / 8)
              FROM library_book GROUP BY state HAVING sum(price) = 0.3"""
    result = shop.value("query_data", sql=text)
    assert result["rows"] == [[0.3, 0.6, 306, 0.0375]]
    assert result["columns"][:2] == ["sum(price)", "sum(price * 3) FILTER (WHERE id > 101)"]
    running = "SELECT sum(sum(price)) OVER (ORDER BY id) = 0.3 FROM library_book GROUP BY id"
    assert rows_of(shop, running) == [[0], [0], [1]]


def test_a_stored_number_is_summed_as_any_other_is(shop):
    for pk, price in {101: "0.10", 102: "0.20", 103: "999999.99", 104: "-999999.99"}.items():
        Book.objects.filter(pk=pk).update(price=Decimal(price))
    sums = "sum({0}), total({0}), avg({0}), sum({0}) FILTER (WHERE 0), total({0}) FILTER (WHERE 0)"
    for column in ("price", "b.price", "id"):
        # In one query, as the last digits of an average depend on the order of the rows.
        both = f"{sums.format(column)}, {sums.format(f'{column} + 0')}"
        (row,) = rows_of(shop, f"SELECT {both} FROM library_book b WHERE id < 105")
        assert repr(row[:5]) == repr(row[5:])
    assert rows_of(shop, "SELECT sum(price) FROM library_book WHERE id < 105") == [[0.3]]


@pytest.mark.parametrize(
    "text",
    [
        "SELECT sum(price) FROM (SELECT name AS price, price AS own FROM library_book)",
        "WITH t(price) AS (VALUES ('x')) SELECT sum(t.price), max(b.price) FROM t, library_book b",
    ],
)
def test_text_under_the_name_of_a_number_is_not_added_up(shop, text):
    assert "adds up text" in shop.failure("query_data", sql=text)


@pytest.mark.skipif(connection.vendor != "postgresql", reason="It is about PostgreSQL's types.")
def test_a_column_of_a_type_that_the_model_does_not_know_is_read_as_text(shop):
    with connection.cursor() as cursor:
        cursor.execute("SET CONSTRAINTS ALL IMMEDIATE")
        cursor.execute("CREATE TYPE state AS ENUM ('in', 'out')")
        cursor.execute("ALTER TABLE library_book ALTER state TYPE state USING state::state")
    assert rows_of(shop, "SELECT state FROM library_book WHERE id = 101") == [["in"]]


def test_text_is_not_added_up_as_nothing(shop):
    assert "'€" in shop.failure("query_data", sql="SELECT sum(tag) FROM library_book")
    assert rows_of(shop, "SELECT sum(replace(tag, '€', '')) FROM library_book") == [[40]]
    result = shop.value("query_data", sql="SELECT sum(tag * 2) FROM library_book")
    assert "library_book.tag is text" in result["notice"]


def test_times_and_the_clock_are_the_users_own(agent):
    late = datetime.datetime(2026, 7, 31, 22, 30, tzinfo=datetime.UTC)
    Book.objects.update(listed_at=late)
    before = timezone.now().replace(microsecond=0)
    text = """SELECT date(listed_at), listed_at = '2026-07-31T22:30:00Z',
              listed_at < '2026-08-01T00:31', datetime('now', 'localtime'), 'now'
              FROM library_book"""
    [[*found, now, word]] = rows_of(agent("greta"), text)
    assert (found, word) == (["2026-08-01", 1, 1], "now")
    with timezone.override("Europe/Berlin"):
        assert before <= timezone.make_aware(datetime.datetime.fromisoformat(now)) <= timezone.now()


def test_a_range_that_stops_at_midnight_is_pointed_out(shop):
    text = f"{COUNT} WHERE listed_at BETWEEN '2026-06-01' AND '2026-07-01'"
    assert "date(listed_at)" in shop.value("query_data", sql=text)["notice"]


def test_what_sqlite_would_get_wrong_in_silence_is_refused(shop):
    for condition, advice in [
        ("strftime('%Y', listed_at) = 2026", "no number equals"),
        ("strftime('%w', b.listed_at) NOT IN (0, 6)", "no number equals"),
        ("CASE strftime('%w', listed_at) WHEN 0 THEN 1 END", "no number equals"),
        ("id IN (SELECT 1 FROM (SELECT strftime('%m', 'now') m FROM library_book) WHERE 3 < m)",
         "no number equals"),
        ("listed_at > date('now') - 30", "'-30 days'"),
        ("current_date - listed_at > 30", "julianday"),
        ("CAST(listed_at AS date) = '2026-07-01'", "date(x)"),
        ("listed_at > date('now', '-2 weeks')", "modifier '-2 weeks'"),
        ("listed_at > date('yesterday')", "time 'yesterday'"),
        ("strftime('%Q', listed_at) = '1'", "format '%Q'"),
        ("listed_at BETWEEN '2026-01-01' AND '31/07/2026'", "is no date"),
        ("date(listed_at) >= '2026-07-01 00:00:00'", "a date alone"),
        ("author_id = 'Ann'", "holds numbers"),
        ("state IN ('out', 'On the shelf')", "codes: 'in' On the shelf"),
    ]:  # fmt: skip
        assert advice in shop.failure("query_data", sql=f"{COUNT} b WHERE {condition}"), condition


def test_what_may_be_a_slip_is_pointed_out(shop):
    for condition, notice in [
        ("name = 'DIARY'", "there is 'Diary'"),
        ("state <> 'lost'", "It holds codes"),
        ("author = 101", "author_id"),
        ("date('now') >= listed_at", "date(listed_at)"),
        ("lower(name) = 'émile'", "only A to Z"),
    ]:
        assert notice in shop.value("query_data", sql=f"{COUNT} WHERE {condition}")["notice"]


def test_sound_sql_of_those_shapes_is_left_alone(shop):
    for text in [
        f"{COUNT} WHERE strftime('%s', 'now') - strftime('%s', listed_at) > 60 AND id <> '7'",
        f"{COUNT} WHERE strftime('%Y', listed_at) + 0 > 2000 AND listed_at >= '2026-01'",
        f"{COUNT} WHERE listed_at BETWEEN '2026-01-01' AND '2026-07-01 23:59' OR state = 'out'",
        f"{COUNT} WHERE CASE WHEN listed_at < date('now') THEN -1 ELSE price END = 'none'",
        f"{COUNT}, json_each('[1]') j WHERE j.id = 'a' AND library_book.id = 1",
        "SELECT listed_at < date('now') AS late FROM library_book WHERE late + 1 = 2",
        "SELECT * FROM (SELECT iif(price, 'Dear', '') price FROM library_book) WHERE price = 'x'",
        "WITH t(id, price) AS (SELECT price, name FROM library_book) SELECT price = 'x' FROM t",
        "SELECT date('1700000000', 'unixepoch', 'start of month', 'weekday 1') AS date",
    ]:
        assert "notice" not in shop.value("query_data", sql=text), text


def test_like_ignores_the_case_of_any_letter(shop):
    Book.objects.filter(pk=101).update(name="ÉMILE's [*]")
    found = "name LIKE 'émile''_ [*%'"
    result = shop.value("query_data", sql=f"SELECT {found} FROM library_book ORDER BY id")
    assert result == {"columns": [found], "rows": [[1], [0], [0], [0]]}


def test_the_word_now_is_a_time_only_in_a_time_function(shop):
    assert rows_of(shop, "SELECT 'now' AS date") == [["now"]]


def test_infinity_is_a_result(shop):
    assert rows_of(shop, "SELECT -1e999") == [["-Infinity"]]


def test_searches_in_text_keep_their_meaning_and_names(shop):
    names = ["replace(trim(' a,b'), ',', '')", "instr('x12', min(12, 13))", "rtrim('ab', NULL)"]
    result = shop.value("query_data", sql=f"SELECT {', '.join(names)}")
    assert result == {"columns": names, "rows": [["ab", 2, None]]}


def test_joins_that_name_no_table_for_their_columns(shop):
    assert rows_of(shop, f"{COUNT} JOIN library_book b USING (state)") == [[16]]
    assert rows_of(shop, f"{COUNT} NATURAL JOIN (SELECT 'in' AS state)") == [[4]]
    with_total = "WITH total(n) AS (SELECT 1) SELECT n, value FROM total, json_each('[7]')"
    assert rows_of(shop, with_total) == [[1, 7]]


def test_an_error_says_what_to_do(shop):
    for text, advice in [
        ("SELECT 1 FROM books", "Valid ones: library_author, library_book"),
        ("SELECT prize FROM library_book", "In library_book: Valid ones: id, name, price"),
        ('SELECT 1 FROM library_book WHERE state = "in"', "single quotes"),
        ("SELECT date_trunc('month', listed_at) FROM library_book", "strftime('%Y-%m', x)"),
        ("SELECT 1 FROM library_book WHERE name ILIKE 'a%'", "use LIKE"),
        ("SELECT '1'::int", "CAST"),
        ("SELECT [trim]('a', hex(zeroblob(300)))", "at most 500 bytes"),
        ("SELECT 1; SELECT 2", "one statement"),
        ("DELETE FROM library_book", "Only a SELECT"),
        ("WITH a AS (SELECT 1) DELETE FROM library_book", "can only read"),
        ("SELECT * FROM sqlite_master", "can only read"),
        ("SELECT * FROM pragma_database_list", "can only read"),
        ("SELECT zeroblob(900000000) || 'x'", "too large"),
        (
            "WITH RECURSIVE n(i) AS (SELECT 1 UNION ALL SELECT i + 1 FROM n) SELECT i FROM n",
            "LIMIT",
        ),
    ]:
        assert advice in shop.failure("query_data", sql=text), text


def test_each_limit_is_an_error(shop, monkeypatch):
    monkeypatch.setattr(sql, "MAX_SECONDS", 0)
    assert "ran for over" in shop.failure("query_data", sql=ENDLESS)
    monkeypatch.setattr(queries, "MAX_LOADED", 3)
    assert "Narrow it with filters" in shop.failure("query_data", sql=COUNT)
    monkeypatch.setattr(queries, "MAX_WAIT", 0)
    monkeypatch.setattr(queries, "_turns", threading.Semaphore(0))
    assert "busy with other queries" in shop.failure("query_data", sql=COUNT)


def test_a_cancelled_query_stops(shop, monkeypatch):
    def running(query):
        query._lists.state.stop(Stop.CANCELLED)
        return run(query)

    run = queries.Query.running
    monkeypatch.setattr(queries.Query, "running", running)
    monkeypatch.setattr(sql, "MAX_SECONDS", 3600)
    with suppress(BaseException):  # A client that has cancelled gets no reply.
        shop.call_tool("query_data", sql=ENDLESS)
    assert ToolCall.objects.get().outcome == "cancelled"


def test_filters_are_applied_or_refused(shop):
    Book.objects.filter(pk=101).update(state="out")
    assert rows_of(shop, COUNT, filters={"library_book": {"state": "Out"}}) == [[1]]
    Book.objects.update(state="in")
    named = "SELECT max(author) FROM library_book"
    assert rows_of(shop, named, filters={"library_book": {"state": "out"}}) == [[None]]
    for filters, problem in [
        ({"library_book": {"colour": "red"}}, "Unknown argument"),
        ({"library_book": {"page": 2}}, "Leave page out"),
        ({"library_author": {}}, "no list read here"),
    ]:
        assert problem in shop.failure("query_data", sql=COUNT, filters=filters)


def test_a_spreadsheet_takes_text_for_text(shop):
    names = ["=1+1", " @x", "a;=b", "-3"]
    for pk, name in enumerate(names, 101):
        Book.objects.filter(pk=pk).update(name=name)
    text = "SELECT name AS '=n', -id AS id FROM library_book ORDER BY 2 DESC"
    file = shop.call_tool("query_data", sql=text, format="csv").content[0].resource
    assert file.mime_type == "text/csv"
    assert '"a;=b",-103' in file.text
    found = [row[0] for row in csv.reader(io.StringIO(file.text))]
    assert found == ["'=n", "'=1+1", "' @x", "a;=b", "'-3"]


def test_a_file_with_other_letters_says_that_it_is_utf_8(shop):
    file = shop.call_tool("query_data", sql="SELECT 'É' AS n", format="csv").content[0].resource
    assert file.text == '\ufeff"n"\r\n"É"\r\n'


def test_a_files_link_lasts_while_its_lists_do(client, configure, registry, settings):
    settings.ROOT_URLCONF = urls(*endpoint("mcp"), path("admin/", site.urls))
    configure(MAX_EMBEDDED_FILE_SIZE=0)
    boss = MCPClient(Member.objects.get(email="boss"), registry=registry)
    link = boss.call_tool("query_data", sql=COUNT, format="csv").content[0].uri
    assert b"4" in b"".join(client.get(link, SERVER_NAME="localhost").streaming_content)
    ToolSetting.objects.create(registry="library", name="list_library_book", enabled=False)
    assert client.get(link, SERVER_NAME="localhost").status_code == 404


def test_the_log_names_the_tables(shop):
    rows_of(shop, f"{COUNT}, library_author")
    assert ToolCall.objects.get().detail == "Tables read: library_book, library_author."


def test_a_token_reaches_only_its_own_tools(agent, boss):
    token, _ = AccessToken.objects.issue(boss.user, "lists", tools=["library:list_library_book"])
    client = agent("boss", auth=token)
    assert rows_of(client, "SELECT max(name) FROM library_book") == [["Diary"]]
    assert "no column" in client.failure("query_data", sql="SELECT slug FROM library_book")
    assert "no table" in client.failure("query_data", sql="SELECT id FROM library_shelf")


def test_a_query_counts_against_its_lists_rate(serve):
    client = serve({Book: Books}, {"list_*": {"throttle": "1/day", "confirm": "Read the books?"}})
    client.answers = [False, True, True]
    assert "did not confirm" in client.failure("query_data", sql=COUNT)
    assert rows_of(client, COUNT) == [[4]]
    assert client.questions[0]["message"].startswith("Read the books?")
    assert "used up" in client.failure("query_data", sql=COUNT)


def test_a_view_that_asks_for_each_row_gives_no_columns(serve):
    client = serve({Book: Books}, {"view_*": {"confirm": True}})
    assert "no column" in client.failure("query_data", sql="SELECT state FROM library_book")


def test_a_query_waits_for_its_lists_approval(serve, agent):
    client = serve({Book: Books, Author: admin.ModelAdmin}, {"list_*_book": {"approval": True}})
    assert rows_of(client, "SELECT count(*) AS library_book FROM library_author") == [[3]]
    assert "needs approval" in client.failure("query_data", sql="SELECT * FROM main.library_book")
    call_id = client.value("query_data", sql=COUNT)["call_id"]
    other = Member.objects.make("chief", is_superuser=True, is_staff=True)
    MCPClient(other, registry=client.registry).approve(call_id)
    assert "[[4]]" in text_of(client.finish(call_id))
    assert "no table" in agent("porter", registry=client.registry).failure("query_data", sql=COUNT)


def test_an_answer_says_when_it_rests_on_nothing(shop):
    Book.objects.update(state="")
    sql = "SELECT name FROM library_book WHERE state = 'in'"
    assert shop.value("query_data", sql=sql)["notice"].endswith("state is empty on every row.")
    answer = shop.value("query_data", sql=sql, filters={"library_book": {"state": "out"}})
    assert answer["notice"] == "library_book has no rows that you may see."
