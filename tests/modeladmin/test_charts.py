"""query_data for a client that shows views: what the person gets, and what the model is told."""

import json

import pytest

from mcp_tools.checks.declarations import estimate_tokens
from tests.declarations.test_views import SHOWS_VIEWS
from tests.modeladmin.library.models import Book
from tests.modeladmin.test_queries import Books
from tests.support.http import text_of

KEY = "django-mcp-tools/shown"


def numbers(count, columns="i"):
    return f"""WITH RECURSIVE n(i) AS (SELECT 1 UNION ALL SELECT i + 1 FROM n WHERE i < {count})
               SELECT {columns} FROM n"""


@pytest.fixture
def chat(serve):
    return serve({Book: Books}, capabilities=SHOWS_VIEWS)


def test_only_a_client_that_shows_views_pays_for_them(chat, settings):
    def told():
        return [each for each in chat.request("tools/list")["tools"] if "_data" in each["name"]]

    _, query = tools = told()
    assert "show" in query["inputSchema"]["properties"] and sum(map(estimate_tokens, tools)) < 500
    chat.capabilities = {}
    assert "show" not in json.dumps(told()) and "_meta" not in told()[1]
    settings.TEMPLATES = []  # As on a site that has only an API.
    assert "<script" in chat.read_resource(query["_meta"]["ui"]["resourceUri"]).contents[0].text


def test_the_person_gets_every_row_and_the_model_a_few_and_the_count(chat):
    result = chat.call_tool("query_data", sql=numbers(10_000), show="table")
    assert result.meta[KEY]["rows"] == [[n] for n in range(1, 10_001)]
    told = result.structured_content
    assert told == json.loads(text_of(result)) and "rows" not in told
    assert (told["row_count"], told["first_rows"]) == (10_000, [[1], [2], [3], [4], [5]])
    assert "all 10,000 rows, and you have only the first 5" in told["notice"]
    assert "over 10,000 rows" in chat.failure("query_data", sql=numbers(10_001), show="table")


def test_the_model_gets_a_small_result_whole_and_so_any_that_it_did_not_ask_to_show(chat):
    assert len(chat.value("query_data", sql=numbers(25), show="table")["rows"]) == 25
    assert chat.value("query_data", sql=numbers(30, "0 AS n")) == {
        "columns": ["n"],
        "rows": [[0]] * 30,
    }
    assert "show='table'" in chat.failure("query_data", sql=numbers(1_001))


def test_a_notice_reaches_both(chat):
    sql = "SELECT tag * 2 FROM library_book, (" + numbers(10) + ")"
    result = chat.call_tool("query_data", sql=sql, show="table")
    assert "tag is text" in result.structured_content["notice"]
    assert result.meta[KEY]["notice"].startswith("library_book.tag is text")


def test_the_model_is_told_when_nobody_was_shown_anything(serve):
    chat = serve({Book: Books}, listing="search", capabilities=SHOWS_VIEWS)
    arguments = {"sql": numbers(30), "show": "table"}
    relayed = chat.value("call_read_tool", name="query_data", arguments=arguments)
    chat.capabilities = {}
    for told in (relayed, chat.value("query_data", **arguments)):
        assert (len(told["rows"]), told["notice"]) == (30, "The user was shown no table or chart.")


def test_a_query_that_waited_for_approval_gives_the_model_every_row(serve, agent):
    options = {"list_library_book": {"approval": "library.view_book"}}
    chat = serve({Book: Books}, options, capabilities=SHOWS_VIEWS)
    sql = f"SELECT i FROM library_book, ({numbers(10)})"
    call_id = chat.value("query_data", sql=sql, show="table")["call_id"]
    agent("reader", registry=chat.registry).approve(call_id)
    told = chat.finish(call_id).structured_content
    assert (len(told["rows"]), told["notice"]) == (40, "The user was shown no table or chart.")


def test_a_tool_that_is_made_from_the_site_can_have_a_view(serve):
    chat = serve({Book: Books}, {"list_library_book": {"ui": "a.html"}}, capabilities=SHOWS_VIEWS)
    assert chat.tools()["list_library_book"].meta["ui"]["resourceUri"].endswith("list_library_book")


def test_series_are_columns_or_the_values_of_the_second(chat):
    def chart(sql):
        drawn = chat.call_tool("query_data", sql=sql, show="bar").meta[KEY]["chart"]
        return drawn["labels"], {each["name"]: each["values"] for each in drawn["series"]}

    wide = "SELECT name, price, nullif(id, 102) AS n FROM library_book WHERE id < 103 ORDER BY id"
    assert chart(wide) == (["Atlas", "Bestiary"], {"price": [4, 8], "n": [101, None]})
    long = "VALUES (1, 'tea', 5), (2, 'gear', -1), (2, 'tea', 0)"
    assert chart(long) == ([1, 2], {"tea": [5, 0], "gear": [None, -1]})
    by_series = "VALUES ('Feb', 'a', 1), ('Apr', 'a', 2), ('Jan', 'b', 3), ('Feb', 'b', 4)"
    assert chart(f"{by_series}, ('Mar', 'b', 5), ('Apr', 'b', 6), ('May', 'b', 7)") == (
        ["Jan", "Feb", "Mar", "Apr", "May"],
        {"a": [None, 1, None, 2, None], "b": [3, 4, 5, 6, 7]},
    )


def test_the_model_is_told_what_was_drawn_and_what_was_not(chat):
    def notice(sql):
        return chat.value("query_data", sql=sql, show="bar")["notice"]

    assert "bar chart of 'year' and 'n' by 'm'" in notice("SELECT 'May' m, 2026 year, 1 n")
    assert "bar chart of 'n' by 'm'" in notice("SELECT 'May' m, '2026' year, 1 n")
    assert notice("SELECT 1, 2 WHERE 0") == "The user is shown only that there are no rows."
    result = chat.call_tool("query_data", sql=numbers(3, "nullif(i, 1) AS day, i"), show="line")
    assert result.meta[KEY]["chart"]["labels"] == [2, 3]
    assert result.meta[KEY]["notice"] == "Rows with no 'day' are not on the line: 1."
    assert result.structured_content["notice"].endswith(result.meta[KEY]["notice"])


def test_what_cannot_be_drawn_is_refused(chat):
    for show, sql, words in [
        ("bar", "SELECT 1", "at least two columns"),
        ("bar", "SELECT name, tag FROM library_book", "is not a number"),
        ("line", "VALUES ('May', 1), ('May', 2)", "two values for 'May'"),
        ("bar", "VALUES ('May', 'a', 1), ('May', 'a', 2)", "two values for 'May' and 'a'"),
        ("line", "VALUES ('May', 2025, 1), ('May', 2026, 2)", "CAST it AS TEXT"),
        ("bar", "VALUES ('May', NULL)", "nothing to draw"),
        ("line", "VALUES (NULL, 1)", "nothing to draw"),
        ("line", "VALUES (1, -1e308), (2, 1e308)", "too large to draw"),
        ("line", numbers(9, "1, 'n' || i, i"), "at most 8 series"),
        ("bar", numbers(201, "i, i, i"), "at most 400 bars, and this has 402"),
    ]:
        assert words in chat.failure("query_data", sql=sql, show=show)
    assert "not both" in chat.failure("query_data", sql="SELECT 1", show="table", format="csv")
