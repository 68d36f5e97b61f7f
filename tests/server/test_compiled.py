"""The queries that are compiled once do what the ORM's own would."""

import pytest
from django.db.models.signals import post_save
from django.utils import timezone

from mcp_tools.database import compiled
from mcp_tools.models import AccessToken, ToolCall


def values_of(row):
    values = (getattr(row, field.attname) for field in row._meta.concrete_fields)
    return [(type(value), value) for value in values], row._state.db, row._state.adding


@pytest.mark.parametrize("use_tz", [True, False])
def test_a_lookup_gives_what_select_related_does(
    clerk, boss, settings, django_assert_num_queries, use_tz
):
    settings.USE_TZ = use_tz
    lookup = compiled.lookup(AccessToken, "digest", "user", "default")
    for user in (clerk, boss):
        limits = {"tools": ["a", "é"], "read_only": user is boss, "expires_at": timezone.now()}
        token, _ = AccessToken.objects.issue(user, "100%s", **limits)
        expected = AccessToken.objects.select_related("user").get(pk=token.pk)
        with django_assert_num_queries(1):
            (found,) = lookup.find_all([token.digest])
            assert values_of(found) == values_of(expected)
            assert values_of(found.user) == values_of(expected.user)
    assert lookup.find_all(["' OR 1=1 --"]) == [None]
    assert compiled.exists(AccessToken, "name", "100%s")
    assert not compiled.exists(AccessToken, "name", "' OR 1=1 --")


def test_an_insert_stores_and_announces_the_row_as_save_does(clerk):
    saved = []

    def note(instance, created, **kwargs):
        saved.append((instance.pk, created))

    rows = [ToolCall(tool="100%s'", user=clerk, arguments={"a": [n, None]}) for n in range(2)]
    post_save.connect(note, ToolCall)
    try:
        for row in rows:
            compiled.insert(row)
    finally:
        post_save.disconnect(note, ToolCall)
    stored = list(ToolCall.objects.order_by("pk"))
    assert stored == rows and saved == [(row.pk, True) for row in stored]
    for name in ("tool", "user", "arguments", "started_at", "token"):
        assert [getattr(row, name) for row in stored] == [getattr(row, name) for row in rows]
