"""Under MCPRouter, simultaneous requests share queries, and each still gets its own answer."""

import threading
from concurrent.futures import ThreadPoolExecutor

import pytest
from asgiref.sync import sync_to_async
from django.core.signals import request_finished
from django.db import OperationalError, connection
from django.db.backends.utils import CursorWrapper
from django.db.models.signals import post_init, post_save
from django.utils import timezone

from mcp_tools import Context, Hint, ToolError
from mcp_tools.calls import catalog, shared
from mcp_tools.calls.audit import Record
from mcp_tools.models import AccessToken, ToolCall
from mcp_tools.threads import pool
from tests.site.desk.models import Member
from tests.support.http import InProcess, Routed
from tests.support.sites import ON_POSTGRES, eventually

pytestmark = pytest.mark.django_db(transaction=True)

LOOKUP, INSERT = 'SELECT "mcp_tools_accesstoken"', 'INSERT INTO "mcp_tools_toolcall"'


class Traffic:
    """Holds back the result of one statement, so that other requests pile up behind it."""

    def __init__(self, monkeypatch, threads):
        self.statements, self.joined, self.threads = [], [], threads
        self.held, self.is_holding, self.may_go = None, threading.Event(), threading.Event()
        execute, join = CursorWrapper.execute, shared.Batcher._join

        def noted(cursor, sql, params=None):
            self.statements.append(sql)
            cursor.sql = sql
            return execute(cursor, sql, params)

        def close_and_hold(cursor, *error):
            cursor.close()
            is_held = self.held and getattr(cursor, "sql", "").startswith(self.held)
            if is_held and not self.is_holding.is_set():
                self.is_holding.set()
                self.may_go.wait(45)

        def counted(batcher, item):
            place = join(batcher, item)
            self.joined.append(LOOKUP if isinstance(item, str) else INSERT)
            return place

        monkeypatch.setattr(CursorWrapper, "execute", noted)
        monkeypatch.setattr(CursorWrapper, "__exit__", close_and_hold)
        monkeypatch.setattr(shared.Batcher, "_join", counted)
        monkeypatch.setattr(shared, "PATIENCE", 45)

    def hold(self, statement, request):
        self.held = statement
        first = self.threads.submit(request)
        assert self.is_holding.wait(45)
        return first

    def pile_up(self, requests):
        waiting = [self.threads.submit(each) for each in requests]
        eventually(lambda: self.joined.count(self.held) == 1 + len(requests))
        return waiting

    def count(self, statement):
        return sum(sql.startswith(statement) for sql in self.statements)


@pytest.fixture
def traffic(monkeypatch, declare):
    @declare
    async def who_async(ctx: Context, number: int = 0) -> str:
        return name_of(ctx.user.get_username())

    @declare(annotations=Hint.READ_ONLY)
    def who_sync(ctx: Context, number: int = 0) -> str:
        return name_of(ctx.user.get_username())

    with ThreadPoolExecutor(8) as threads:
        traffic = Traffic(monkeypatch, threads)
        yield traffic
        traffic.may_go.set()


def name_of(email):
    return email.partition("@")[0]


def client_of(name, kind=Routed):
    _, secret = AccessToken.objects.issue(Member.objects.make(name), last_used_at=timezone.now())
    return kind(token=secret)


def calling(client, tool="who_async", **arguments):
    return lambda: client.text(tool, **arguments)


def test_each_caller_in_a_shared_lookup_is_who_their_token_says(traffic, configure):
    configure(AUDIT="off")
    ann, bob, stranger = client_of("ann"), client_of("bob"), Routed(token="mcp_made-up")
    traffic.hold(LOOKUP, calling(ann))
    *known, unknown = traffic.pile_up(
        [calling(bob), calling(ann), calling(bob), lambda: stranger.send("tools/list").status]
    )
    traffic.may_go.set()
    assert [each.result() for each in known] == ["bob", "ann", "bob"]
    assert unknown.result() == 401
    assert traffic.count(LOOKUP) == 2


def test_a_user_who_cannot_be_loaded_fails_no_other_request(traffic):
    def refuse(instance, **kwargs):
        if name_of(instance.email) == "bad":
            raise ValueError("A field cannot be decrypted.")

    ann, bad = client_of("ann"), client_of("bad")
    requests = [lambda each=each: each.send("tools/list").final for each in (ann, bad)]
    post_init.connect(refuse, Member)
    try:
        traffic.hold(LOOKUP, requests[0])
        replies = traffic.pile_up(requests)
        traffic.may_go.set()
        assert ["result" in each.result() for each in replies] == [True, False]
    finally:
        post_init.disconnect(refuse, Member)


def test_a_lookup_that_began_before_a_revocation_serves_no_later_request(traffic):
    ann = client_of("ann")
    earlier = traffic.hold(LOOKUP, lambda: ann.send("tools/list").status)
    AccessToken.objects.update(revoked_at=timezone.now())
    (later,) = traffic.pile_up([lambda: ann.send("tools/list").status])
    traffic.may_go.set()
    assert (earlier.result(), later.result()) == (200, 401)


def test_a_stuck_lookup_holds_up_no_other_for_long(traffic, monkeypatch):
    monkeypatch.setattr(shared, "PATIENCE", 0.01)
    ann, bob = client_of("ann"), client_of("bob")
    stuck = traffic.hold(LOOKUP, lambda: ann.send("tools/list").status)
    assert bob.text("who_async") == "bob" and not stuck.done()


@pytest.mark.parametrize("tool", ["who_async", "who_sync"])
def test_calls_that_end_together_share_an_insert_and_reply_only_after_it(traffic, tool):
    clients = [client_of(f"user{number}") for number in range(6)]
    calls = [calling(client, tool, number=number) for number, client in enumerate(clients)]
    replies = [traffic.hold(INSERT, calls[0])]
    # Each at its own time, so that no lookup is shared and each thread has a connection.
    for count, call in enumerate(calls[1:], 2):
        replies.append(traffic.threads.submit(call))
        eventually(lambda count=count: traffic.joined.count(INSERT) == count)
    assert not any(each.done() for each in replies)
    traffic.may_go.set()
    assert [each.result() for each in replies] == [f"user{number}" for number in range(6)]
    stored = {name_of(row.username): row.arguments for row in ToolCall.objects.filter(outcome="ok")}
    assert stored == {f"user{number}": {"number": number} for number in range(6)}
    assert traffic.count(INSERT) == 2


def test_a_row_that_cannot_be_written_takes_no_other_with_it(traffic, monkeypatch, caplog):
    make_row = Record._row

    def spoiling(*arguments):
        row = make_row(*arguments)
        row.tool = None if name_of(row.username) == "bad" else row.tool
        return row

    monkeypatch.setattr(Record, "_row", spoiling)
    first, *others = (calling(client_of(name)) for name in ("first", "ann", "bad", "bob"))
    traffic.hold(INSERT, first)
    replies = traffic.pile_up(others)
    traffic.may_go.set()
    assert [each.result() for each in replies] == ["ann", "bad", "bob"]
    stored = sorted(name_of(row.username) for row in ToolCall.objects.all())
    assert stored == ["ann", "bob", "first"]
    assert caplog.text.count("Could not write the row") == 1


@pytest.mark.skipif(not ON_POSTGRES, reason="needs a connection that can be lost")
@pytest.mark.parametrize("tool", ["who_async", "who_sync"])
@pytest.mark.parametrize("is_committed", [False, True])
def test_a_row_is_stored_once_if_its_batch_loses_the_connection(
    traffic, monkeypatch, tool, is_committed
):
    execute, faults = CursorWrapper.execute, [OperationalError("The connection was lost.")]

    def lose_connection(cursor, sql, params=None):
        if not (faults and sql.startswith(INSERT)):
            return execute(cursor, sql, params)
        if is_committed:
            execute(cursor, sql, params)
        connection.connection.close()
        raise faults.pop()

    monkeypatch.setattr(CursorWrapper, "execute", lose_connection)
    assert client_of("ann").text(tool) == "ann"
    assert not faults and ToolCall.objects.count() == 1


def test_a_batch_that_gets_no_thread_holds_up_no_later_one(traffic, monkeypatch):
    def refuse(*arguments):
        raise RuntimeError("can't start new thread")

    ann = client_of("ann")
    with monkeypatch.context() as patch:
        patch.setattr(pool.Pool, "submit", refuse)
        assert ann.text("who_async") == "ann"
    assert ann.text("who_async") == "ann"
    assert ToolCall.objects.count() == 2


@pytest.mark.parametrize("outcome", ["ok", "error"])
def test_an_async_tool_gives_up_its_connection_before_it_waits_for_its_row(
    traffic, declare, outcome
):
    """Or as many such calls as the database's pool has connections would wait for each other."""
    thread, is_given_up = threading.local(), threading.Event()

    @declare(annotations=Hint.READ_ONLY)
    async def query() -> str:
        await sync_to_async(setattr)(thread, "has_queried", True)
        if outcome == "error":
            raise ToolError("No.")
        return "Yes."

    def note(**kwargs):
        if vars(thread).pop("has_queried", False):
            is_given_up.set()

    ann = client_of("ann")
    request_finished.connect(note)
    try:
        reply = traffic.hold(INSERT, lambda: ann.call("query"))
        assert is_given_up.wait(20)
    finally:
        request_finished.disconnect(note)
    traffic.may_go.set()
    reply.result()
    assert ToolCall.objects.get().outcome == outcome


def test_a_thread_gets_its_connection_before_it_makes_others_wait_for_the_overrides(
    traffic, monkeypatch
):
    """Those others may hold the whole pool. A request that shared a lookup holds nothing."""
    load, was_connected = catalog.load, []

    def noted():
        was_connected.append(connection.connection is not None)
        return load()

    monkeypatch.setattr(catalog, "load", noted)
    traffic.threads.submit(lambda: (catalog.current(), connection.close())).result()
    assert was_connected == [True]


def test_a_receiver_still_hears_of_each_row(traffic):
    saved = []

    def note(instance, **kwargs):
        saved.append((instance.pk, name_of(instance.username)))

    post_save.connect(note, ToolCall)
    try:
        client_of("ann").text("who_async")
    finally:
        post_save.disconnect(note, ToolCall)
    assert saved == [(ToolCall.objects.get().pk, "ann")]


def test_requests_that_pass_through_middleware_share_nothing(traffic):
    assert client_of("ann", InProcess).text("who_sync") == "ann"
    assert traffic.joined == [] and ToolCall.objects.count() == 1


def test_a_call_that_times_out_while_it_waits_for_a_thread_has_its_row(sites):
    with sites(MCP_TOOLS={"THREADS": 1}) as site:
        client, first, second = site.serve().client(), site.gate(), site.gate()
        held = client.start("hold_sync", gate=first.name)
        assert client.call("hurry_sync", gate=second.name)["isError"]
        first.open()
        assert "result" in held.final
        assert eventually(lambda: site.outcomes(second.name)) == ["cancelled"]


@pytest.mark.skipif(ON_POSTGRES, reason="is about SQLite")
def test_rows_that_wait_behind_a_slow_writer_share_a_commit_before_the_server_exits(sites):
    with sites() as site, ThreadPoolExecutor(10) as threads:
        server, gate = site.serve(), site.gate()
        client = server.client()
        stream = client.listen()
        slow = threads.submit(client.text, "write_then_hold", gate=gate.name)
        gate.reached()
        assert set(threads.map(lambda _: client.text("add_numbers", a=9182), range(40))) == {"9183"}
        before = commits(site)
        server.process.terminate()
        assert "result" in stream.final  # So the server has seen the signal.
        gate.open()
        assert slow.result() == gate.name
        server.process.wait(45)
        assert site.outcomes("9182") == ["ok"] * 40
        assert commits(site) - before < 10


def commits(site):
    """SQLite counts them in the header of its file."""
    return int.from_bytes((site.folder / "db.sqlite3").read_bytes()[24:28])
