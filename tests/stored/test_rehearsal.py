import json
import logging
import os
import re
import secrets
import time
import uuid
from datetime import UTC, datetime, timedelta
from functools import wraps
from itertools import chain, count, cycle, repeat
from types import SimpleNamespace

import django
import pytest
from django.contrib.admin.models import LogEntry
from django.contrib.auth.models import Permission
from django.contrib.sessions.models import Session as LoginSession
from django.core import signing
from django.core.files.base import ContentFile
from django.core.files.storage import FileSystemStorage, default_storage
from django.core.mail import EmailMessage, send_mail
from django.db import transaction
from django.utils import formats, timezone
from django.utils.log import AdminEmailHandler

from mcp_tools import ToolError
from mcp_tools.calls.rehearsal import Rehearsal
from mcp_tools.changes.recorder import Recorder
from mcp_tools.models import StoredCall, ToolCall
from tests.site.desk.models import Member, Note, Tag, Ticket
from tests.stored.conftest import notes, start
from tests.support.http import text_of

hooks = []


def shout(starting: str) -> int:
    """Put some notes in capitals, and tag the deed with a name that differs in each run."""
    found = list(Note.objects.filter(text__startswith=starting))
    if not found:
        raise ToolError("No note starts so.")
    for note in found:
        Note.objects.filter(pk=note.pk).update(text=note.text.upper())
    Tag.objects.create(name=secrets.token_hex(4))
    transaction.on_commit(lambda: hooks.append(starting))
    return len(found)


@pytest.fixture(autouse=True)
def _notes(db):
    hooks.clear()
    Note.objects.bulk_create([Note(text="apple"), Note(text="pear")])


def shown():
    rows = json.loads(StoredCall.objects.get().rehearsal)["rows"]
    return sorted(row["fields"][0]["new"] for row in rows if row["model"] == "desk.Note")


def outcomes():
    return sorted(ToolCall.objects.values_list("outcome", "approver"))


def test_the_approver_sees_the_rows_and_the_rehearsal_leaves_nothing(
    registry, mcp, approver, django_capture_on_commit_callbacks
):
    registry.tool(shout, approval=True, rehearse=True)
    with django_capture_on_commit_callbacks(execute=True):
        call_id = start(mcp, "shout", starting="a")
    assert shown() == ["APPLE"] and outcomes() == [("rehearsed", ""), ("waiting", "")]
    assert sorted(notes()) == ["apple", "pear"] and not Tag.objects.exists() and hooks == []
    approver.approve(call_id)
    assert text_of(mcp.finish(call_id)) == "1" and sorted(notes()) == ["APPLE", "pear"]
    assert outcomes() == [("ok", "boss@example.com"), ("rehearsed", "")]
    assert ToolCall.objects.get(outcome="ok").changes.count() == 2
    assert not ToolCall.objects.get(outcome="rehearsed").changes.exists()


def test_a_rehearsal_does_not_count_as_a_run_that_may_have_made_changes(registry, mcp, approver):
    registry.tool(shout, approval=True, rehearse=True)
    call_id = start(mcp, "shout", starting="a")
    StoredCall.objects.update(is_repeatable=False)  # As in a project with several databases.
    assert "has not run" in text_of(mcp.finish(call_id))
    approver.reject(call_id)
    assert "It changed nothing." in text_of(mcp.finish(call_id))


def test_a_run_that_comes_to_other_rows_waits_for_approval_again(registry, mcp, approver):
    registry.tool(shout, approval=True, rehearse=True)
    approver.approve(call_id := start(mcp, "shout", starting="a"))
    Note.objects.create(text="apricot")
    again = mcp.finish(call_id).structured_content
    assert again["status"] == "awaiting_approval" and "no longer as shown" in again["message"]
    assert shown() == ["APPLE", "APRICOT"] and sorted(notes()) == ["apple", "apricot", "pear"]
    approver.approve(call_id)
    assert text_of(mcp.finish(call_id)) == "2" and Tag.objects.count() == 1


def test_nobody_is_asked_to_approve_what_cannot_work(registry, mcp):
    registry.tool(shout, approval=True, rehearse=True)
    assert text_of(mcp.call_tool("shout", starting="z")) == "No note starts so."
    assert not StoredCall.objects.exists()


def test_a_user_who_confirms_sees_the_rows_and_is_asked_again_if_they_differ(declare, http, clerk):
    clerk.user_permissions.add(Permission.objects.get(codename="view_note"))
    declare(shout, confirm=True, rehearse=True)
    params = {"name": "shout", "arguments": {"starting": "a"}}

    def confirm(asked):
        ((key, question),) = asked["inputRequests"].items()
        replies = {key: {"action": "accept", "content": {"confirm": True}}}
        more = {"inputResponses": replies, "requestState": asked["requestState"]}
        return question["params"]["message"], http.result("tools/call", params | more)

    first = http.result("tools/call", params)
    Note.objects.create(text="apricot")
    message, second = confirm(first)
    assert '"apple" → "APPLE"' in message and "APPLE" not in notes()
    message, result = confirm(second)
    assert '"apricot" → "APRICOT"' in message and text_of(result) == "2"


def test_a_call_that_is_confirmed_and_approved_asks_its_user_once(registry, mcp, approver):
    registry.tool(shout, confirm=True, approval=True, rehearse=True)
    mcp.answers = [True]
    approver.approve(call_id := start(mcp, "shout", starting="a"))
    assert text_of(mcp.finish(call_id)) == "1"


def test_a_rejection_ends_the_calls_one_row(registry, mcp, approver):
    registry.tool(shout, approval=True)
    approver.reject(start(mcp, "shout", starting="a"), "No.")
    assert outcomes() == [("denied", "boss@example.com")]


@pytest.fixture
def approved(registry, mcp, approver):
    """Have a rehearsed call approved, make an edit, and say whether the call then waits again."""

    def approved(function, edit=lambda: None):
        registry.tool(function, name="rehearsed", approval=True, rehearse=True)
        approver.approve(call_id := start(mcp, "rehearsed"))
        edit()
        result = mcp.finish(call_id)
        assert not result.is_error, result
        return "waits" if "awaiting_approval" in text_of(result) else "ran"

    return approved


def test_it_is_held_to_the_old_values_that_were_shown(approved):
    apple = Note.objects.filter(pk=Note.objects.get(text="apple").pk)
    assert approved(lambda: apple.update(text="set"), lambda: apple.update(text="edit")) == "waits"
    assert apple.get().text == "edit"
    (row,) = json.loads(StoredCall.objects.get().rehearsal)["rows"]
    assert row["fields"] == [{"name": "text", "old": "edit", "new": "set"}]


def test_it_is_held_to_new_values_that_come_from_other_rows(approved):
    def copy():
        Tag.objects.create(name=Note.objects.earliest("pk").text)

    assert approved(copy, lambda: Note.objects.update(text="plum")) == "waits"
    assert not Tag.objects.exists()


def test_it_is_held_to_its_links(approved, clerk):
    ticket = Ticket.objects.create(owner=clerk)
    Tag.objects.create(name="b")

    def link():
        ticket.tags.add(Tag.objects.first())

    assert approved(link, lambda: Tag.objects.create(name="a")) == "waits"
    assert not ticket.tags.exists()


def test_it_is_held_to_real_keys_even_if_they_are_secret(approved):
    later = timezone.now() + timedelta(days=1)
    LoginSession.objects.create(session_key="b" * 32, expire_date=later)

    def gist():
        with Recorder(records=lambda model: True) as recorder, transaction.atomic():
            LoginSession.objects.earliest("pk").delete()
            rehearsal = Rehearsal(recorder.changes())
            transaction.set_rollback(True)
        return rehearsal.gist

    first = gist()
    LoginSession.objects.create(session_key="a" * 32, expire_date=later)
    assert gist() != first


def test_times_generated_keys_and_random_values_differ_by_nature(approved, clerk):
    def enrol():
        member = Member.objects.make("new", last_login=timezone.now().replace(microsecond=1))
        ticket = Ticket.objects.create(owner=member, title=secrets.token_hex(8))
        ticket.tags.add(Tag.objects.create(name="new"))

    def others_add_rows():
        Ticket.objects.create(owner=clerk).tags.add(Tag.objects.create(name="other"))

    assert approved(enrol, others_add_rows) == "ran"


def test_an_async_tool_can_be_rehearsed(approved):
    async def add():
        await Note.objects.acreate(text="once")

    assert approved(add) == "ran" and notes().count("once") == 1


def note(pk):
    return Note.objects.filter(pk=pk)


def source():
    return Note.objects.earliest("pk").text


def set_source(text):
    return lambda: note(Note.objects.earliest("pk").pk).update(text=text)


class TestWhatVaries:
    @pytest.fixture(autouse=True)
    def later(self, monkeypatch):
        """A clock that jumps ahead at each call of this, and in place of a rehearsal's wait.

        Otherwise it only ticks when it is read, so that each run of a test signs the same times.
        """
        self.ahead, ticks = datetime(2027, 1, 5, 10, 20, 10, tzinfo=UTC).timestamp(), count(1)
        monkeypatch.setattr(time, "time", lambda: self.ahead + next(ticks) / 10_000)
        monkeypatch.setattr(timezone, "now", lambda: datetime.fromtimestamp(time.time(), UTC))
        clock = SimpleNamespace(time=time.time, sleep=self.wait)
        monkeypatch.setattr("mcp_tools.calls.rehearsal.time", clock)
        return lambda: self.wait(20 * 3600 + 7 * 60 + 11)

    def wait(self, seconds):
        self.ahead += seconds

    PARTS = {
        "code": lambda: secrets.token_hex(20),
        "uuid": uuid.uuid4,
        "key": lambda: f"INV-{Tag.objects.create(name='new').pk:05}",
        "now": lambda: timezone.now(),
        "second": lambda: timezone.localtime().strftime("%Y-%m-%d %H:%M:%S"),
        "reference": lambda: f"R{timezone.now():%Y%m%d%H%M%S}",
        "file name": lambda: f"dump_{timezone.localtime():%Y-%m-%d_%H-%M-%S}.zip",
        "calendar": lambda: f"{timezone.now():%Y%m%dT%H%M%SZ}",
        "on the page": lambda: formats.time_format(timezone.localtime()),
        "today": timezone.localdate,
        "expiry": lambda: (timezone.now() + timedelta(days=14)).isoformat(timespec="seconds"),
        "epoch": lambda: int(time.time()) + 90,
        "signature": lambda: signing.dumps("a", key="key"),
        "signature of letters": lambda: re.sub(r"\d", "x", signing.dumps("a", key="key")),
    }

    @pytest.mark.parametrize("part", PARTS)
    @pytest.mark.parametrize("is_edited", [False, True])
    def test_only_that_part_of_a_text_may_differ(self, approved, later, part, is_edited):
        def write():
            data = {"at": str(self.PARTS[part]()), "what": source()}
            Note.objects.create(text=json.dumps(data, separators=",:"))

        def meanwhile():
            Tag.objects.create(name="other")
            later()
            if is_edited:
                set_source("plum")()

        assert approved(write, meanwhile) == ("waits" if is_edited else "ran")

    def test_one_rows_random_value_does_not_free_anothers(self, approved):
        def write():
            Note.objects.bulk_create([Note(text=secrets.token_hex()), Note(text=source())])

        assert approved(write, set_source("plum")) == "waits"

    @pytest.mark.parametrize("moved, outcome", [(30, "ran"), (31, "waits")])
    def test_a_deadline_is_not_taken_for_the_clock(self, approved, clerk, moved, outcome):
        def write():
            Member.objects.make("new", last_login=source())
            Note.objects.create(text=source())

        set_source("2027-02-01 12:00:30+00:00")()
        assert approved(write, set_source(f"2027-02-01 12:00:{moved}+00:00")) == outcome

    def test_a_coarse_time_is_learnt_from_one_more_wait(self, approved, later, mcp, approver):
        def write():
            Note.objects.create(text=f"Until {timezone.now() + timedelta(minutes=30):%H:%M}.")

        assert approved(write, later) == "waits"
        approver.approve(call_id := StoredCall.objects.get().pk)
        later()
        assert "awaiting_approval" not in text_of(mcp.finish(call_id)) and len(notes()) == 3

    @pytest.mark.parametrize("codes", [("ab-cd", "e_f-g", "hij"), ("a#b(c", "d(e!f#g", "h@i")])
    def test_a_random_code_may_have_punctuation(self, approved, codes):
        each = iter(codes)
        assert approved(lambda: Note.objects.create(text=f"Use {next(each)} now").pk) == "ran"

    @pytest.mark.parametrize("shape", ["_-_{}", "{}-_U", "{0:.20}-H_{0:.20}"])
    @pytest.mark.parametrize("before, outcome", [("a:1yKffn:", "ran"), ("a:refund:", "waits")])
    def test_only_a_signature_may_agree_in_part_by_chance(self, approved, shape, before, outcome):
        alike = [shape.format(each * 40) for each in "ab"]
        endings = chain(alike, repeat("c" * 43))
        assert approved(lambda: Note.objects.create(text=before + next(endings)).pk) == outcome

    def test_a_long_code_that_does_not_match_is_not_tried_in_every_way(self, approved):
        def write():
            Note.objects.create(text=f"{next(signs) * 60} {source()}")

        signs = cycle("#!")
        assert approved(write, set_source("plum")) == "waits"

    def test_a_time_stays_as_far_ahead_of_the_clock(self, approved):
        def write():
            Note.objects.create(text=str(timezone.now() + timedelta(days=len(source()))))

        assert approved(write, set_source("fig")) == "waits"

    @pytest.mark.parametrize("is_edited", [False, True])
    def test_a_number_that_equals_a_new_key_is_held_as_a_number(self, approved, is_edited):
        key = Tag.objects.create(name="last").pk + 1

        def write():
            Tag.objects.create(name="new")
            LogEntry.objects.create(user=Member.objects.first(), object_id=key, action_flag=1)
            Note.objects.create(text=source())

        def meanwhile():
            Tag.objects.create(name="other")
            set_source(str(key + is_edited))()

        set_source(str(key))()
        assert approved(write, meanwhile) == ("waits" if is_edited else "ran")

    @pytest.mark.parametrize("part", ["second", "expiry", "code", "key"])
    def test_a_user_confirms_once(self, registry, mcp, later, part):
        @registry.tool(confirm=True, rehearse=True)
        def write():
            Note.objects.create(text=f"At {self.PARTS[part]()}.")
            self.wait(3)

        mcp.answers = [True]
        assert not mcp.call_tool("write").is_error and len(notes()) == 3

    @pytest.mark.parametrize("where", ["to", "subject", "body", "html", None])
    def test_mail_is_held_to_what_was_shown(self, approved, later, mailoutbox, where):
        def send():
            parts = dict.fromkeys(["to", "subject", "body", "html"], "same") | {where: source()}
            body = f"{parts['body']}\nhttps://example.com/{secrets.token_hex()}/"
            to = [f"{parts['to']}@example.com"]
            send_mail(parts["subject"], body, None, to, html_message=parts["html"])

        assert approved(send, set_source("plum")) == ("waits" if where else "ran")
        assert len(mailoutbox) == (0 if where else 1)

    @pytest.mark.parametrize("where", ["from_email", "reply_to", "headers", "attachments"])
    def test_mail_is_held_to_its_sender_and_attached_text(self, approved, mailoutbox, where):
        def send():
            address = f"{source()}@example.com"
            given = {"from_email": address, "reply_to": [address], "headers": {"From": address}}
            given["attachments"] = [("to.csv", address.encode(), "text/csv")]
            EmailMessage("Hello", to=["to@example.com"], **{where: given[where]}).send()

        assert approved(send, set_source("plum")) == "waits" and not mailoutbox


class Overwriting(FileSystemStorage):
    def get_available_name(self, name, max_length=None):
        if self.exists(name):
            os.remove(self.path(name))
        return name


def decorated_storage():
    class Decorated(FileSystemStorage):
        @wraps(FileSystemStorage.get_available_name)
        def get_available_name(self, name, max_length=None):
            if self.exists(name):
                os.remove(self.path(name))
            return name

    return Decorated


@pytest.mark.parametrize("how", ["overwrite", "remove", "remove in a decorator", "delete first"])
def test_a_rehearsal_leaves_the_storage_as_it_was(registry, mcp, approver, tmp_path, how):
    kinds = {"remove": Overwriting, "remove in a decorator": decorated_storage()}
    kind = kinds.get(how, FileSystemStorage)
    storage = kind(tmp_path, allow_overwrite=how == "overwrite")
    (tmp_path / "old.txt").write_text("old")

    @registry.tool(approval=True, rehearse=True)
    def save():
        if how == "delete first":
            storage.delete("old.txt")
        for name in ("old.txt", "new.txt"):
            assert storage.save(name, ContentFile("fresh")) == name and storage.size(name) == 5
            with storage.open(name) as file:
                assert file.read() == b"fresh"

    def stored():
        return {path.name: path.read_text() for path in tmp_path.iterdir()}

    approver.reject(start(mcp, "save"))
    assert stored() == {"old.txt": "old"}
    approver.approve(call_id := start(mcp, "save"))
    assert not mcp.finish(call_id).is_error
    assert stored() == {"old.txt": "fresh", "new.txt": "fresh"}


@pytest.mark.parametrize("mode, then", [("w", "ab"), ("a", "oldab"), ("r+", "abd")])
def test_a_rehearsal_writes_to_a_copy_of_a_file_that_it_opens(
    registry, mcp, approver, tmp_path, mode, then
):
    storage = FileSystemStorage(tmp_path)
    (tmp_path / "old.txt").write_text("old")

    @registry.tool(approval=True, rehearse=True)
    def write():
        with storage.open("old.txt", mode) as file, storage.open("new.txt", "xb") as other:
            file.write("ab")
            other.write(b"new")
        with storage.open("old.txt", "a") as file:
            file.write("!")
        with storage.open("old.txt", "r") as file:
            assert file.read() == f"{then}!" and storage.size("old.txt") == len(then) + 1

    def stored():
        return {path.name: path.read_text() for path in tmp_path.iterdir()}

    approver.approve(call_id := start(mcp, "write"))
    assert stored() == {"old.txt": "old"}
    assert not mcp.finish(call_id).is_error
    assert stored() == {"old.txt": f"{then}!", "new.txt": "new"}


class TestHeldEffects:
    @pytest.fixture
    def call_id(self, registry, mcp, settings):
        settings.ADMINS = [("Admin", "admin@example.com")] if django.VERSION < (6,) else ["a@b.org"]
        default_storage.delete("held.txt")
        default_storage.save("held.txt", ContentFile(b"kept"))

        @registry.tool(approval=True, rehearse=True)
        def refund(report: bool = False):
            Note.objects.filter(text__startswith="a").update(text="refunded")
            message = EmailMessage("Refunded", "All of it.")
            for message.to in (["one@example.com"], ["two@example.com"]):
                assert message.send() == 1
            default_storage.delete("held.txt")
            if report:
                AdminEmailHandler().emit(logging.makeLogRecord({"msg": "Odd."}))

        return start(mcp, "refund")

    def test_a_rejected_call_had_none(self, approver, call_id, mailoutbox):
        mail = json.loads(StoredCall.objects.get().rehearsal)["mail"]
        assert mail[1] == {"to": ["two@example.com"], "subject": "Refunded", "body": "All of it."}
        approver.reject(call_id)
        assert mailoutbox == [] and default_storage.exists("held.txt")

    def test_they_happen_once_and_only_in_the_run_that_commits(
        self, mailoutbox, mcp, approver, call_id
    ):
        approver.approve(call_id)
        Note.objects.create(text="another")
        mcp.finish(call_id)
        assert mailoutbox == [] and default_storage.exists("held.txt")
        approver.approve(call_id)
        assert not mcp.finish(call_id).is_error
        assert [each.to for each in mailoutbox] == [["one@example.com"], ["two@example.com"]]
        assert not default_storage.exists("held.txt")

    def test_an_error_report_always_goes(self, mailoutbox, mcp, call_id):
        start(mcp, "refund", report=True)
        assert mailoutbox and all("Odd." in each.subject for each in mailoutbox)
