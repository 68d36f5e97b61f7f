"""Queries that search or sort by a secret. Which rows they find would spell it out."""

from collections import Counter
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from typing import Any

from django.db.models import F, Lookup, QuerySet
from django.db.models.expressions import Col
from django.db.models.sql import Query

from mcp_tools.database.watcher import Statement, listening
from mcp_tools.exceptions import ToolError
from mcp_tools.openapi.query_params import query_text
from mcp_tools.secrets.policy import is_secret_field, is_secret_key, is_secret_model, is_secret_path

NO_COLUMN = "A secret cannot be searched, filtered or sorted by."

# To find a row by these takes the whole secret, as an invitation's code does.
_WHOLE = ("exact", "iexact", "in", "isnull")


def secrets_in(rows: Any) -> Counter[Any]:
    """Those that a QuerySet is filtered or sorted by."""
    if not isinstance(rows, QuerySet):
        return Counter()
    query = rows.query
    nodes = query.where, *_ordering(query)
    return Counter(each for node in nodes for each in _secrets_below(node, query))


@contextmanager
def refusing_guesses(arguments: Any, is_exempt: Callable[[], bool]) -> Iterator[None]:
    """For a view whose QuerySet is never in our hands. What no argument chose tells nothing."""
    texts, refused = set(_texts_in(arguments)), []

    def listen(statement: Statement, run: Callable[[], Any]) -> Any:
        if not is_exempt() and statement.compiler and _guesses(statement.compiler.query, texts):
            refused.append(ToolError(NO_COLUMN))
            raise refused[0]
        return run()

    if not texts:
        yield
        return
    try:
        with listening(listen):
            yield
    finally:
        if refused:  # The view may have answered it, or pydantic made another error of it.
            raise refused[0]


def _guesses(query: Any, texts: set[str]) -> bool:
    for term in _ordering(query):
        for secret in _secrets_below(term, query):
            name = str(getattr(secret, "name", secret)).casefold()
            if any(name in text for text in texts):
                return True
    parts = query.where, *query.annotations.values(), *query.combined_queries
    nodes: list[Any] = [*parts, getattr(query, "inner_query", None)]
    while nodes:
        if isinstance(node := nodes.pop(), Query):
            if _guesses(node, texts):
                return True
        elif hasattr(node, "get_source_expressions"):
            if isinstance(node, Lookup) and _is_guess(node, query, texts):
                return True
            nodes += node.get_source_expressions()
    return False


def _is_guess(lookup: Any, query: Any, texts: set[str]) -> bool:
    if lookup.lookup_name in _WHOLE or not any(_secrets_below(lookup.lhs, query)):
        return False
    # A search splits its text into words, and a view may add a prefix or a pattern.
    sought = _texts_in(getattr(lookup.rhs, "value", lookup.rhs))
    return any(each in text or text in each for each in sought for text in texts)


def _texts_in(value: Any) -> Iterator[str]:
    if isinstance(value, dict | list | tuple):
        for item in value.values() if isinstance(value, dict) else value:
            yield from _texts_in(item)
    elif isinstance(value, str | int | float) and value != "":
        yield query_text(value).casefold()


def _ordering(query: Any) -> list[Any]:
    return [F(term.lstrip("-")) if isinstance(term, str) else term for term in query.order_by]


def _secrets_below(node: Any, query: Any) -> Iterator[Any]:
    if isinstance(node, Query):
        yield from _secrets_below(node.where, node)
    elif isinstance(node, F):
        if is_secret_path(query.model, name := str(node.name)):  # type: ignore[attr-defined]
            yield name
        yield from _secrets_below(query.annotations.get(name), query)
    elif isinstance(node, Col):
        if is_secret_field(node.target) or is_secret_model(node.target.model):
            yield node.target
    elif hasattr(node, "get_source_expressions"):
        if is_secret_key(key := str(getattr(node, "key_name", ""))):  # A key inside JSON.
            yield key
        for child in node.get_source_expressions():
            yield from _secrets_below(child, query)
