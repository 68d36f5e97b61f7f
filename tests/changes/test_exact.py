"""What is stored can be read back as it was, and no secret is stored in clear."""

import tracemalloc
import uuid
from datetime import date, time, timedelta

import pytest
from django import forms
from django.contrib import admin
from django.contrib.admin.models import CHANGE, LogEntry
from django.db import connection
from pydantic import SecretStr

from mcp_tools.changes import finding, recorder
from mcp_tools.changes.data import for_display
from mcp_tools.changes.log import changes_of, exact_changes_of
from mcp_tools.changes.recorder import Recorder
from mcp_tools.models import Change, ToolCall
from tests.changes.models import Box, Gauge, Label, Option, Safe, Shelf, Van

pytestmark = [
    pytest.mark.usefixtures("tables"),
    pytest.mark.django_db(transaction=connection.vendor == "mysql"),
]

NUL = "" if connection.vendor == "postgresql" else "\0"
ODD_FLOAT = {"postgresql": float("nan"), "sqlite": float("-inf")}.get(connection.vendor, 1e300)
AWKWARD = {
    "reading": ODD_FLOAT,
    "total": 2**63 - 1,
    "interval": timedelta(days=-1, microseconds=7),
    "day": date(2026, 2, 28),
    "hour": time(1, 2, 3, 4),
    "dump": bytes(range(256)),
    "data": {"n": 10**30, "deep": [[{"x": 0.1, "": True}]], "long": "é" * 30_000},
    "text": f"a{NUL}b" * 5_000,
    "serial": uuid.UUID(int=7),
}


def exact():
    return exact_changes_of(ToolCall.objects.latest("pk"))


def sides(row, side):
    return {field["name"]: field[side] for field in row["fields"] if side in field}


def stored():
    return str(list(Change.objects.values()))


def test_each_kind_of_value_is_read_back_as_it_was(run):
    gauge = Gauge.objects.create()
    for write, side in [
        (lambda: Gauge.objects.update(**AWKWARD), "new"),
        (lambda: gauge.delete()[0], "old"),
    ]:
        (shown,) = run(write)["rows"]
        assert sides(shown, side)["dump"] == "[256 bytes]" and len(str(shown)) < 6_000
        assert exact()["complete"]
        values = sides(exact()["rows"][0], side)
        for name, value in AWKWARD.items():
            back = Gauge._meta.get_field(name).to_python(values[name])
            assert back == value or repr(back) == repr(value) == "nan", name


def test_a_secret_key_is_sealed_wherever_it_goes(run, boss):
    def lock() -> None:
        safe = Safe.objects.create(token="skeleton-key", password="hunter22")
        Gauge.objects.create(safe=safe).safes.add(safe)
        LogEntry.objects.log_actions(boss.pk, [safe], CHANGE)

    assert len(run(lock)["rows"]) >= 3
    assert "skeleton" not in stored() and "hunter" not in stored()
    rows = {row["model"]: row for row in exact()["rows"]}
    assert rows["changes.Safe"]["pk"] == "skeleton-key"
    assert sides(rows["changes.Gauge"], "added") == {"safes": ["skeleton-key"]}
    assert sides(rows["admin.LogEntry"], "new")["object_repr"] == "skeleton-key hunter22"


def test_a_secret_setting_is_sealed_whatever_its_row_is_called(run, boss):
    Option.objects.create(key="SMTP_PASSWORD", value="hunter22")
    Option.objects.create(key="MOTD", value="Welcome")

    def change() -> None:
        for option in Option.objects.order_by("pk"):
            option.value += "!"
            option.save()
            LogEntry.objects.log_actions(boss.pk, [option], CHANGE)

    assert run(change)["complete"]
    assert "hunter" not in stored() and "Welcome!" in stored()
    assert sides(exact()["rows"][0], "new") == {"value": "hunter22!"}
    assert "hunter" not in str(for_display(exact(), declared_only=True))


def test_a_secret_that_did_not_change_is_sealed_in_the_admins_log(run, boss):
    safe = Safe.objects.create(token="a", password="hunter22")

    def lock() -> None:
        Safe.objects.update(photo=b"1")
        LogEntry.objects.log_actions(boss.pk, [safe], CHANGE)

    assert run(lock)["complete"] and "hunter" not in stored()


def test_a_field_with_a_password_input_is_sealed(run):
    class GaugeForm(forms.ModelForm):
        pin = forms.CharField(widget=forms.PasswordInput)

    Gauge.objects.create(pin="old-pin")
    admin.site.register(Gauge, form=GaugeForm)
    try:
        run(lambda: Gauge.objects.update(pin="new-pin"))
    finally:
        admin.site.unregister(Gauge)
    assert "old-pin" not in stored() and "new-pin" not in stored()
    assert exact()["rows"][0]["fields"] == [{"name": "pin", "old": "old-pin", "new": "new-pin"}]


def test_secrets_inside_values_are_sealed(registry, mcp):
    @registry.tool
    def connect(word: SecretStr) -> None:
        text = f"https://me:in-a-url@example.com {word.get_secret_value()}"
        Gauge.objects.create(text=text, data={"api_key": "in-json"}, dump=text.encode())

    mcp.call_tool("connect", word="an-argument")
    for secret in ("in-a-url", "in-json", "an-argument"):
        assert secret not in stored() and secret in str(exact())


def test_a_field_that_is_declared_secret_later_is_masked_from_then_on(run, configure):
    run(lambda: Gauge.objects.create(pin="4321-x").pk)
    configure(SECRET_FIELDS=["changes.Gauge.pin"])
    assert sides(changes_of(ToolCall.objects.get())["rows"][0], "new")["pin"] == "********"


def test_whoever_judges_a_call_sees_what_only_looks_secret():
    with Recorder() as recording:
        Safe.objects.create(token="skeleton-key")
        Gauge.objects.create(data={"key": "blue"}, text="Say friend.")
    changes = recording.changes()
    shown = for_display(changes, scrub=lambda text: text.replace("friend", "*"), declared_only=True)
    assert "blue" in str(shown) and "skeleton" not in str(shown) and "friend" not in str(shown)
    assert "blue" not in str(for_display(changes)) and "skeleton" in str(changes)


def test_a_row_that_is_not_exact_still_shows(run, settings):
    run(lambda: Gauge.objects.create(dump=b"1").pk + Shelf.objects.create().pk)
    assert len(exact()["rows"]) == 2
    settings.SECRET_KEY = "another"
    assert exact()["unlisted"] == [{"model": "changes.Gauge", "count": 1}]
    Change.objects.update(is_exact=False, sealed="")  # As an earlier release stored them.
    assert not exact()["rows"] and not exact()["complete"]
    assert len(changes_of(ToolCall.objects.get())["rows"]) == 2


def test_the_last_row_of_a_large_update_is_found(run):
    Van.objects.bulk_create(Van(id=n + 1) for n in range(1_203))
    assert run(lambda: Van.objects.update(state=2))["complete"]
    assert Change.objects.filter(finding.changes_to("changes.Van", "1203")).count() == 1
    assert not finding.may_have_changed(ToolCall.objects.all(), "changes.Van")


def test_a_call_whose_rows_are_not_all_listed_may_have_changed_any(run, monkeypatch):
    def doubts(label=""):
        calls = finding.may_have_changed(ToolCall.objects.order_by("pk"), label)
        return [call.tool for call in calls]

    def raw(statement):
        with connection.cursor() as cursor:
            cursor.execute(statement)

    monkeypatch.setattr(recorder, "MAX_ROWS", 2)
    Van.objects.bulk_create(Van() for _ in range(3))
    Shelf.objects.create().labels.add(Label.objects.create())
    run(lambda: Van.objects.update(state=2))
    run(lambda: raw("DELETE FROM changes_shelf_labels"))
    run(lambda: Safe.objects.create(token="skeleton") and None)
    assert (doubts("changes.van"), doubts("changes.Fridge")) == (["tool0"], ["tool1"])
    assert (doubts("changes.Safe"), doubts("changes.Box")) == (["tool2"], [])
    assert doubts() == ["tool0", "tool1"]
    ToolCall.objects.create(tool="lost", detail="Its changes could not be recorded.")
    assert doubts("changes.Box") == ["lost"]


def test_wide_rows_are_listed_without_holding_them_all():
    shelf, other = Shelf.objects.create(code="a"), Shelf.objects.create(code="b")
    Box.objects.bulk_create((Box(shelf=shelf, note="x" * 300_000) for _ in range(100)), 20)
    tracemalloc.start()
    with Recorder() as recording:
        Box.objects.update(spare=other)
    peak = tracemalloc.get_traced_memory()[1]
    tracemalloc.stop()
    assert recording.changes()["complete"]
    assert peak < 15_000_000


FILLER = "word " * 2_000


@pytest.mark.parametrize(
    ("name", "wrap"),
    [
        ("text", lambda end: f"{FILLER}{end} {FILLER}"),
        ("data", lambda end: {"same": FILLER, "note": FILLER + end}),
        ("data", lambda end: [*range(9_000), end]),
        ("data", lambda end: {**dict.fromkeys(map(str, range(5_000)), 1), "last one": end}),
    ],
)
def test_a_late_edit_of_a_long_value_is_what_is_shown(run, name, wrap):
    Gauge.objects.create(**{name: wrap("Tuesday")})
    (row,) = run(lambda: Gauge.objects.update(**{name: wrap("Friday")}))["rows"]
    old, new = str(sides(row, "old")), str(sides(row, "new"))
    assert "Tuesday" in old and "Friday" in new and "the same]" in new and len(new) < 2_000
    assert sides(exact()["rows"][0], "old") == {name: wrap("Tuesday")}


def test_no_excerpt_begins_inside_a_secret(run):
    def text(end):
        return f'{{"about": "{FILLER}", "private_key": "{"k3y" * 900}", "day": "{end}"}}'

    Gauge.objects.create(text=text("Tuesday"))
    shown = str(run(lambda: Gauge.objects.update(text=text("Friday"))))
    assert "Friday" in shown and "k3y" not in shown
