"""Open each admin page several times as a superuser. Prints the timings as JSON."""

import json
import sys
import time
from collections.abc import Iterator
from datetime import timedelta
from typing import Any

import django
from django.db import connection
from django.test import Client
from django.test.utils import CaptureQueriesContext
from django.urls import reverse
from django.utils import timezone
from django.utils.http import urlencode

from benchmarks.workload import catalog_names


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


def pages() -> Iterator[tuple[str, str]]:
    from mcp_tools.models import Change, ToolCall, ToolSetting

    def url(name: str, *args: int, **query: str) -> str:
        return f"{reverse(f'admin:mcp_tools_{name}', args=args)}?{urlencode(query)}"

    yield "Tools", url("toolsetting_changelist")
    setting = ToolSetting.objects.earliest("name")  # Opening the list has made the rows.
    yield "One tool", url("toolsetting_change", setting.pk)
    yield "Try a tool", url("toolsetting_try", setting.pk)
    yield "Overview", url("overview_changelist")
    call = ToolCall.objects.filter(outcome="error").earliest("pk")
    yield "Calls", url("toolcall_changelist")
    yield "Calls: search for a user", url("toolcall_changelist", q=call.username)
    yield "Calls: search for an old error reference", url("toolcall_changelist", q=call.reference)
    yield "Calls: search that finds nothing", url("toolcall_changelist", q="a-search-term")
    change = Change.objects.get(call=call)
    reference = f"{change.model}:{change.object_pk}"
    yield "Calls: search for an object's name", url("toolcall_changelist", q=f'"{change.name}"')
    yield "Calls: search for that name without quotes", url("toolcall_changelist", q=change.name)
    sku = change.keywords.split()[-1]
    yield "Calls: search for an object's SKU", url("toolcall_changelist", q=sku)
    yield "Calls: search for an object's ID", url("toolcall_changelist", q=reference)
    yield "Calls: one tool's", url("toolcall_changelist", tool=call.tool)
    yield "Calls: errors only", url("toolcall_changelist", outcome__exact="error")
    yield "One call", url("toolcall_change", call.pk)
    yield "Sessions", url("session_changelist")
    yield "Tokens", url("accesstoken_changelist")
    yield "New token", url("accesstoken_add")


def measure(client: Client, label: str, url: str, repeats: int) -> dict[str, Any]:
    seconds = []
    for _ in range(1 + repeats):
        with CaptureQueriesContext(connection) as queries:
            started = time.perf_counter()
            status = client.get(url).status_code
            seconds.append(time.perf_counter() - started)
        if status != 200:
            sys.exit(f"{url} answered {status}.")
    return {"label": label, "seconds": seconds, "queries": len(queries)}


def main(repeats: int) -> None:
    from django.contrib.auth.models import User

    populate(len(catalog_names()))
    client = Client()
    client.force_login(User.objects.create_superuser("admin"))
    print(json.dumps([measure(client, label, url, repeats) for label, url in pages()]))


if __name__ == "__main__":
    django.setup()
    main(int(sys.argv[1]))
