"""Open each admin page as a superuser, in several rounds, and print the timings as JSON."""

import json
import sys
import time
from collections.abc import Iterator
from datetime import timedelta

import django
from django.db import connection
from django.test import Client
from django.test.utils import CaptureQueriesContext
from django.urls import reverse
from django.utils import timezone
from django.utils.http import urlencode

from benchmarks.workload import catalog_names

OBJECT = "Calls: an object"
BUSY_KEY = "50000"


def populate(count: int) -> None:
    from django.contrib.auth.models import User

    from mcp_tools.declarations.registry import DEFAULT_KEY
    from mcp_tools.models import AccessToken, Session

    users = User.objects.bulk_create(User(username=f"user{n}") for n in range(count))
    AccessToken.objects.bulk_create(
        AccessToken(user=user, name=f"token{user.pk}", digest=str(user.pk)) for user in users
    )
    Session.objects.bulk_create(
        Session(
            user=user,
            digest=str(user.pk),
            registry=DEFAULT_KEY,
            revision="2025-11-25",
            expires_at=timezone.now() + timedelta(days=1),
        )
        for user in users
    )


def url(name: str, **query: str) -> str:
    return f"{reverse(f'admin:mcp_tools_{name}')}?{urlencode(query)}"


def searches() -> Iterator[tuple[str, str]]:
    from mcp_tools.models import ToolCall

    call = ToolCall.objects.filter(outcome="error").earliest("pk")
    yield "Calls: search for a user", url("toolcall_changelist", q=call.username)
    yield "Calls: search for an old error reference", url("toolcall_changelist", q=call.reference)
    yield "Calls: search that finds nothing", url("toolcall_changelist", q="a-search-term")


def object_searches(pk: str) -> Iterator[tuple[str, str]]:
    from mcp_tools.models import Change

    changes = Change.objects.filter(object_pk=pk)
    change, count = changes[0], changes.count()
    terms = {
        "`app.Model:pk`": f"{change.model}:{pk}",
        "ID": pk,
        "name": change.name,
    }
    for kind, term in terms.items():
        yield f"{OBJECT} with {count:,} calls, by {kind}", url("toolcall_changelist", q=term)


def pages() -> Iterator[tuple[str, str]]:
    yield "Tools", url("toolsetting_changelist")
    yield "Overview", url("overview_changelist")
    yield "Calls", url("toolcall_changelist")
    yield from searches()
    yield "Calls: search that finds every call", url("toolcall_changelist", q="item")
    yield "Sessions", url("session_changelist")
    yield "Tokens", url("accesstoken_changelist")
    yield from object_searches("12345")
    yield from object_searches(BUSY_KEY)


def measure(client: Client, url: str) -> tuple[float, int]:
    """The seconds that it took, and the number of queries."""
    with CaptureQueriesContext(connection) as queries:
        started = time.perf_counter()
        status = client.get(url).status_code
        seconds = time.perf_counter() - started
    if status != 200:
        sys.exit(f"{url} answered {status}.")
    return seconds, len(queries)


def main(rounds: int) -> None:
    from django.contrib.auth.models import User

    populate(len(catalog_names()))
    client = Client()
    client.force_login(User.objects.create_superuser("admin"))
    print(
        json.dumps([{label: measure(client, to) for label, to in pages()} for _ in range(rounds)])
    )


if __name__ == "__main__":
    django.setup()
    main(int(sys.argv[1]))
