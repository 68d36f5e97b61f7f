"""The Calls pages and `manage.py mcp calls`."""

import json
from datetime import UTC, datetime, timedelta
from io import StringIO

import pytest
from django.contrib.admin.models import DELETION, LogEntry
from django.contrib.auth.models import Group
from django.contrib.contenttypes.models import ContentType
from django.core.management import CommandError, call_command
from django.db import connection
from django.test.utils import CaptureQueriesContext
from django.urls import reverse

from mcp_tools.changes import finding
from mcp_tools.database import search
from mcp_tools.models import CallHistory, ToolCall
from mcp_tools.models.audit import Change
from tests.changes.models import Fridge, Gauge, Safe, Shelf, Shift, Slot, Sticker, Van
from tests.site.desk.models import Member

pytestmark = [pytest.mark.usefixtures("tables"), pytest.mark.django_db]

LIST = "/admin/mcp_tools/toolcall/"


@pytest.fixture
def found(client, boss):
    client.force_login(boss)
    return lambda **query: [call.tool for call in client.get(LIST, query).context["cl"].result_list]


def calls(*arguments):
    call_command("mcp", "calls", *arguments, stdout=(output := StringIO()), stderr=output)
    return output.getvalue()


def page(client):
    return client.get(f"{LIST}{ToolCall.objects.latest('pk').pk}/change/").text


def test_calls_are_found_by_the_object_that_they_changed(run, found):
    Shelf.objects.create(id=71, code="SKU-9", name="Café crème")
    Fridge.objects.create(id=72, code="F", name="Dairy")
    run(lambda: Shelf.objects.filter(pk=71).update(name="Green tea"))
    run(lambda: Fridge.objects.update(stock=9))
    run(lambda: Slot(aisle="a b", number=2).save())
    for text in ("CAFÉ", '"green tea"', "sku-9", "71", "#71", "changes.shelf:071", "clerk tea"):
        assert found(q=text) == ["tool0"], text
    assert found(q="changes.Fridge:72") == found(q="changes.Shelf:72") == ["tool1"]
    assert found(q='"changes.Slot:a b,2"') == ["tool2"]
    assert found(q='"tea green"') == found(q="changes.Shelf:7") == found(q="changes.Shelf:x") == []


def test_any_name_of_an_object_finds_all_of_its_calls(run, found):
    run(lambda: Fridge.objects.create(code="F", name="Großer Café").pk)
    run(lambda: Shelf.objects.update(name="Dairy"))
    run(lambda: Fridge.objects.update(degrees=2))
    run(lambda: Shelf.objects.create(code="S", name="Bread").pk)
    for text in ("dairy", "GROSSER", "cafe", "café dairy"):
        assert found(q=text) == ["tool2", "tool1", "tool0"], text


def test_a_name_is_found_as_a_plain_keyboard_types_it(run, found):
    name = "Łódź Øresund Iş\u0131k Đà Ærø O\u2019Brien"
    run(lambda: Shelf.objects.create(code="a", name=name).pk)
    run(lambda: Shelf.objects.create(code="b", name="D'Arcy Saint-Denis").pk)
    for text in ("lodz", "oresund", "isik", "aero", "O'Brien", "ŁÓDŹ", "lodz da"):
        assert found(q=text) == ["tool0"], text
    assert found(q="d\u2019arcy") == found(q="saint\u2013denis") == ["tool1"]


def test_the_admins_own_log_is_out_of_the_list_and_folded_away(run, client, boss):
    shelf = Shelf.objects.create(code="a")

    def delete():
        LogEntry.objects.log_actions(boss.pk, [boss], DELETION)
        shelf.delete()

    run(delete)
    client.force_login(boss)
    listed, shown = client.get(LIST).text, page(client)
    assert ">Deleted</span> <b><bdi>Shelf " in listed and "log entry" not in listed.lower()
    assert shown.index("Shelf <bdi>") < shown.index('<details class="mcp-log">')


def test_a_number_in_a_name_is_matched_whole(run, found):
    run(lambda: Shelf.objects.create(id=1, code="TP-71").pk)
    run(lambda: Shelf.objects.create(id=2, code="TP-710").pk)
    run(lambda: Shelf.objects.create(id=3, code="TP-171").pk)
    assert found(q="tp-71") == found(q="71") == ["tool0"]
    assert len(found(q="TP-")) == 3


def test_objects_with_secret_keys_are_not_taken_for_one(run, found):
    run(lambda: Safe.objects.create(token="a") and None)
    run(lambda: Safe.objects.create(token="b") and None)
    Change.objects.filter(call__tool="tool0").update(search_text="vault")
    assert found(q="vault") == ["tool0"]


@pytest.mark.parametrize("limit", ["FEW", "MANY", "MAX_OBJECTS"])
def test_a_common_term_finds_every_call(run, found, monkeypatch, limit):
    monkeypatch.setattr(finding, limit, 2)
    run(lambda: len(Shelf.objects.bulk_create(Shelf(code=c, name="Tea") for c in "abc")))
    for tool in ("tea_a", "tea_b", "tea_c", "coffee"):
        ToolCall.objects.create(tool=tool)
    assert sorted(found(q="tea")) == ["tea_a", "tea_b", "tea_c", "tool0"]
    assert found(q="tea _b") == ["tea_b"]


@pytest.mark.parametrize("limit", ["FEW", "MANY"])
def test_an_object_with_many_calls_is_found_by_a_former_name(run, found, monkeypatch, limit):
    monkeypatch.setattr(finding, limit, 2)
    run(lambda: Shelf.objects.create(name="Tea").pk)
    run(lambda: Shelf.objects.update(name="Coffee"))
    run(lambda: Shelf.objects.update(stock=1))
    ToolCall.objects.create(tool="make_tea")
    assert found(q="tea") == ["make_tea", "tool2", "tool1", "tool0"]


def test_a_rare_word_narrows_a_common_one_in_either_order(run, found, monkeypatch):
    monkeypatch.setattr(finding, "FEW", 3)
    run(lambda: Shelf.objects.create(code="a", name="Teapot red").pk)
    run(lambda: Shelf.objects.create(code="b", name="Teapot crimson").pk)
    run(lambda: Shelf.objects.create(code="c", name="Teapot").pk)
    run(lambda: Shelf.objects.create(code="d", name="Mug red crimson").pk)
    assert found(q="teapot red") == ["tool0"]
    assert found(q="teapot crimson") == ["tool1"]


def test_a_word_narrows_the_calls_of_a_much_changed_object(run, found, monkeypatch):
    monkeypatch.setattr(finding, "FEW", 3)
    run(lambda: Shelf.objects.create(code="a", name="Teapot red").pk)
    run(lambda: Shelf.objects.update(stock=1))
    run(lambda: Shelf.objects.update(stock=2))
    run(lambda: Shelf.objects.create(code="b", name="Mug red").pk)
    assert found(q="teapot red") == found(q="teapot clerk") == ["tool2", "tool1", "tool0"]
    assert found(q="teapot tool1") == found(q="teapot tool1 red") == ["tool1"]
    assert found(q="teapot mug") == []


def test_a_word_narrows_calls_that_changed_many_objects(run, found, monkeypatch):
    monkeypatch.setattr(finding, "FEW", 3)
    run(lambda: len(Shelf.objects.bulk_create(Shelf(code=c, name="Mug") for c in "abc")))
    assert found(q="tool0 mug") == ["tool0"]
    assert found(q="tool0 jug") == []


def log_changes(pks):
    """One call for each of these shelves' keys, oldest first, and each quicker than the last."""
    start = datetime(2026, 1, 1, tzinfo=UTC)
    ToolCall.objects.bulk_create(
        ToolCall(tool=f"t{n}", started_at=start + timedelta(seconds=n), duration_ms=len(pks) - n)
        for n in range(len(pks))
    )
    Change.objects.bulk_create(
        Change(call_id=call, action="updated", model="changes.Shelf", object_pk=pk)
        for call, pk in zip(
            ToolCall.objects.order_by("started_at").values_list("pk", flat=True), pks, strict=True
        )
    )


def test_an_objects_calls_are_paged_in_the_chosen_order(found):
    log_changes([7] * 102 + [8])
    assert found(q="changes.Shelf:7", p=3) == ["t1", "t0"]
    assert found(q="changes.Shelf:7", p=3, o="-6") == ["t100", "t101"]
    assert found(q="changes.Shelf:7", all="") == [f"t{n}" for n in reversed(range(102))]
    assert found(q="changes.Shelf:7", tool="t5") == ["t5"]


@pytest.fixture
def fresh_log():
    """The dead rows of earlier tests would count in the costs of a plan."""
    with connection.cursor() as cursor:
        cursor.execute("TRUNCATE mcp_tools_toolcall, mcp_tools_change CASCADE")


@pytest.mark.skipif(connection.vendor != "postgresql", reason="needs PostgreSQL")
def test_an_objects_old_calls_are_found_without_going_through_the_newer_ones(fresh_log, found):
    log_changes([7] * 1_000 + [8] * 2_000)
    with connection.cursor() as cursor:
        cursor.execute("ANALYZE mcp_tools_toolcall, mcp_tools_change")
        with CaptureQueriesContext(connection) as queries:
            assert found(q="changes.Shelf:7")[0] == "t999"
            assert "t999" in calls("changes.Shelf:7")
        for query in queries.captured_queries:
            cursor.execute(f"EXPLAIN {query['sql']}")
            assert "mcp_tools_toolcall_started_at" not in str(cursor.fetchall())


@pytest.mark.skipif(connection.vendor != "postgresql", reason="needs PostgreSQL")
def test_a_search_has_an_index_for_each_look_at_the_calls(fresh_log):
    ToolCall.objects.bulk_create(ToolCall(tool="sell", username="ann") for _ in range(2_000))
    with connection.cursor() as cursor:
        cursor.execute("ANALYZE mcp_tools_toolcall")
        with CaptureQueriesContext(connection) as queries:
            assert calls("teapot") == "No calls were found.\n"
        plans = ""
        for query in queries.captured_queries:
            cursor.execute(f"EXPLAIN {query['sql']}")
            plans += str(cursor.fetchall())
    for index in ("by_tool", "by_caller", "by_token_name", "by_client", "with_detail"):
        assert f"mcp_tools_call_{index}" in plans
    assert "Seq Scan on mcp_tools_toolcall" not in plans


@pytest.mark.parametrize("most", [1, search.MAX_DISTINCT])
def test_callers_are_found_however_many_there_are(found, monkeypatch, most):
    monkeypatch.setattr(search, "MAX_DISTINCT", most)
    ToolCall.objects.create(tool="buy", username="ann", token_name="Büro", client="Zed")
    ToolCall.objects.create(tool="sell", username="ann", token_name="Büro", client="5% [a]")
    ToolCall.objects.create(tool="lend", username="Joanna", reference="00ff00")
    assert found(q="ANN") == ["lend", "sell", "buy"]
    assert found(q="BÜRO") == ["sell", "buy"]
    assert found(q="%") == found(q="[a]") == found(q="ELL") == ["sell"]
    assert found(q="0FF0") == ["lend"] and found(q="z.d") == []


def test_a_call_is_found_by_its_approver(found):
    for tool, approver in (("buy", "Zoë"), ("sell", "ann"), ("lend", "")):
        call = ToolCall.objects.create(tool=tool, approver=approver)
        CallHistory.objects.create(call=call, key=tool)
    assert found(q="ZO") == found(q="ZOË") == ["buy"]


def test_a_term_is_in_one_column_and_in_any_script(found):
    ToolCall.objects.create(tool="sell", username="ann", detail="Нет чая, 5% Crème a\\b")
    for text in ("ЧАЯ", "crÈme", "5%", "a\\b", "ANN"):
        assert found(q=text) == ["sell"], text
    assert found(q="sellann") == found(q="s_ll") == found(q="crêpe") == []
    assert calls("a\0b") == "No calls were found.\n"


def test_a_generic_relation_is_a_change_to_its_object(run, found):
    van = Van.objects.create(id=7, name="Bertha")
    shelf = Shelf.objects.create(id=7, code="a")
    ContentType.objects.get_for_models(Van, Shelf)
    sticker, tagged = run(lambda: van.stickers.create(id=3).pk)["rows"]
    assert (sticker["model"], sticker["action"]) == ("changes.Sticker", "created")
    assert (tagged["model"], tagged["action"]) == ("changes.Van", "updated")
    assert tagged["fields"] == [{"name": "stickers", "added": [3], "removed": []}]
    assert len(run(lambda: Sticker.objects.create(id=4, target=shelf).pk)["rows"]) == 1
    broken = run(lambda: Sticker.objects.filter(pk=3).update(object_id="x"))
    assert broken["complete"] and broken["rows"][1]["fields"][0]["removed"] == [3]
    assert found(q="bertha") == found(q="changes.Van:7") == ["tool2", "tool0"]


def test_a_through_model_is_a_change_to_its_object(run, found, client):
    van, crew = Van.objects.create(id=7, name="Bertha"), Group.objects.create(id=5)
    shift, crewed = run(lambda: van.crews.add(crew))["rows"]
    assert shift["model"] == "changes.Shift"
    assert crewed["fields"] == [{"name": "crews", "added": [5], "removed": []}]
    assert reverse("admin:auth_group_change", args=[5]) in page(client)
    assert len(run(lambda: Shift.objects.update(hours=4))["rows"]) == 1
    run(lambda: van.crews.clear())
    assert found(q="bertha") == ["tool2", "tool0"]


def test_values_are_shown_as_people_know_them(run, found, client):
    Van.objects.create(name="Bertha", log="a" * 3000)
    run(lambda: Van.objects.update(state=2, left_at=datetime(2026, 7, 1, 12, tzinfo=UTC)))
    shown = page(client)
    assert "Parked (1)" in shown and "Away (2)" in shown and "13:00:00 WEST" in shown
    assert "not shown" not in shown and "Error reference" not in shown
    run(lambda: Van.objects.update(log="a" * 2999 + "b"))
    assert "aaab</bdi>" in page(client) and "not shown" not in page(client)
    Van.objects.update(log="https://ann:first@example.com")
    run(lambda: Van.objects.update(log="https://ann:other@example.com"))
    assert "The difference is in what is not shown." in page(client)


def test_search_finds_what_the_list_shows(found, client):
    moment = datetime(2026, 7, 1, 12, 34, 56, tzinfo=UTC)
    ToolCall.objects.create(tool="count_products", client="Claude Code", detail="Out of stock.")
    ToolCall.objects.create(registry="staff", tool="count", client="ChatGPT", started_at=moment)
    ToolCall.objects.create(tool="greet", client="Code Claude", arguments={"to": "Café"})
    assert found(q="staff:count") == found(q="chatgpt") == found(tool="staff:count") == ["count"]
    assert found(tool="count", registry="staff") == ["count"] and found(tool="count") == []
    assert found(q='"claude code"') == found(q="stock") == ["count_products"]
    assert found(q="CAFÉ", tool="greet") == ["greet"]
    assert len(found(tool="")) == 3
    assert "13:34:56 WEST" in client.get(LIST).text


def test_values_are_only_for_staff_who_may_view_the_model(run, found, client, clerk):
    run(lambda: Member.objects.filter(pk=clerk.pk).update(team="<b>crimson</b>"))
    assert "→ <bdi>&lt;b&gt;crimson&lt;/b&gt;" in client.get(LIST).text
    client.force_login(Member.objects.make("auditor", "view_toolcall", is_staff=True))
    assert "Updated 1 member" in (listed := client.get(LIST).text) and "crimson" not in listed
    hidden = page(client)
    assert "Hidden from you: Updated 1 member" in hidden
    assert "crimson" not in hidden and str(clerk.pk) not in hidden
    assert found(q=f"desk.Member:{clerk.pk}") == found(q=str(clerk.pk)) == []
    client.force_login(Member.objects.make("hr", "view_toolcall", "view_member", is_staff=True))
    assert ">red<" in page(client) and "&lt;b&gt;crimson&lt;/b&gt;" in page(client)
    assert found(q=f"desk.Member:{clerk.pk.hex}") == ["tool0"]


def test_an_object_is_linked_to_its_page_unless_it_was_deleted(run, found, client):
    run(lambda: Group.objects.create(id=5, name="Buyers").pk)
    link = reverse("admin:auth_group_change", args=[5])
    assert link in page(client)
    run(lambda: Group.objects.all().delete()[0])
    assert "Buyers" in page(client) and link not in page(client)


def test_changes_outlive_their_model(run, found, client):
    run(lambda: Shelf.objects.create(id=1, name="Tea").pk)
    Change.objects.update(model="gone.Shelf")
    assert "Tea" in page(client) and "Tea" in calls("--object", "gone.Shelf:1")


def test_the_command_lists_calls_with_their_changes(run):
    Shelf.objects.bulk_create([Shelf(id=1, code="a", name="Tea"), Shelf(id=2, code="b")])
    run(lambda: Shelf.objects.update(price=5))
    run(lambda: Shelf.objects.filter(pk=2).update(name="Hot cocoa"))
    heading, *lines = calls("--object", "changes.Shelf:1").splitlines()
    assert "test:tool0" in heading and "clerk@example.com" in heading
    assert lines == ['  Updated changes.Shelf:1 "Tea"', '    price: null → "5.00"']
    call, before_it_was_named = json.loads(calls("hot cocoa", "--json"))
    assert before_it_was_named["tool"] == "test:tool0"
    assert call["changes"]["rows"][0]["fields"] == [{"name": "name", "old": "", "new": "Hot cocoa"}]
    assert "tool1" not in calls("--tool", "test:tool0")
    assert "older calls" in calls("--limit", "1") and "older calls" not in calls()
    assert calls("nothing") == "No calls were found.\n"
    for wrong, message in [("changes.Shelf", "primary key"), ("changes.Shelve:1", "no model")]:
        with pytest.raises(CommandError, match=message):
            calls("--object", wrong)


def test_changes_expire_with_their_call(run):
    run(lambda: Shelf.objects.create(code="old").pk)
    ToolCall.objects.update(started_at="2020-01-01T00:00Z")
    run(lambda: Shelf.objects.create(code="new").pk)
    call_command("mcp", "cleanup", stdout=StringIO())
    assert Change.objects.get().call == ToolCall.objects.get()


@pytest.mark.parametrize("length", [60, 3_000])
def test_the_list_shows_where_two_long_texts_differ(run, found, client, length):
    Gauge.objects.create(text="x" * length + "before")
    run(lambda: Gauge.objects.update(text="x" * length + "after"))
    assert "xbefore</bdi> → <bdi>…xxxxxxxxxxafter</bdi>" in client.get(LIST).text
