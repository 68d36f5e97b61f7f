"""Try it: runs a tool as the signed-in staff user, on the path that a client's call takes.

The arguments stay in their form while a question is open, and are sent again with the answer. So
no secret among them is kept anywhere else. The requestState refuses any change to them.

A form is acted on once, to whichever worker it is sent. A row records that it ran.
Its result is only cached, sealed, for a few minutes.

A call that waits for a worker or an approver is followed at the same address, with ?call=ID.

The page's script gets a run as a stream, and cancels it by dropping that. Each line is JSON:
{"steps": [...]} while the tool runs, and at the end {"html": ...} or {"error": ...}. A stream's
body is read after the middleware has returned, so the tool runs on a thread of its own, in a fresh
pass through the middleware.
"""

import asyncio
import json
import logging
import re
import secrets
import threading
import time
from collections.abc import AsyncIterator, Callable, Generator, Iterator
from contextlib import closing, suppress
from functools import partial
from typing import Any
from urllib.parse import unquote

from django import forms
from django.contrib.admin import AdminSite
from django.core import signing
from django.core.cache import cache
from django.core.exceptions import PermissionDenied
from django.core.handlers.asgi import ASGIRequest
from django.db import DatabaseError, connections
from django.http import HttpRequest, QueryDict, StreamingHttpResponse
from django.template.loader import render_to_string
from django.urls import get_script_prefix, set_script_prefix
from django.utils.crypto import salted_hmac
from django.utils.translation import gettext
from django.utils.translation import gettext_lazy as _

from mcp_tools import tenants
from mcp_tools.admin.base import admin_url, pretty
from mcp_tools.admin.changes import present_changes
from mcp_tools.admin.schema_forms import JSONField, SchemaForm
from mcp_tools.calls.access import Gate
from mcp_tools.calls.catalog import Entry
from mcp_tools.calls.confirmation import describe_mail
from mcp_tools.calls.disclosure import Disclosure
from mcp_tools.calls.pipeline import ToolRun
from mcp_tools.changes.log import changes_of
from mcp_tools.changes.visibility import Viewer, masked
from mcp_tools.database import Locked
from mcp_tools.database.rows import primary
from mcp_tools.declarations.questions import YES_OR_NO
from mcp_tools.declarations.registry import Registry
from mcp_tools.http.responder import event_reply
from mcp_tools.models import SpentState, StoredCall, ToolCall
from mcp_tools.models.stored import Status
from mcp_tools.protocol import JSON
from mcp_tools.protocol.clients import Client
from mcp_tools.protocol.errors import MCPError
from mcp_tools.protocol.numbers import encode, with_digits
from mcp_tools.schemas.results import json_text
from mcp_tools.secrets.sealing import seal, unseal
from mcp_tools.server import tasks
from mcp_tools.server.dispatch import arguments_in, dispatch
from mcp_tools.server.exchange import Exchange
from mcp_tools.server.local import Cancelled, LocalTransport
from mcp_tools.server.steps import Ready, Step
from mcp_tools.site.passes import SitePass, describe
from mcp_tools.site.requests import SiteRequest
from mcp_tools.stored import lifecycle

CLIENT = Client("Django admin", capabilities={"elicitation": {"form": {}, "url": {}}})
SALT = "mcp_tools.console.question"


class RunForm(forms.Form):
    use_required_attribute = False

    raw = JSONField(
        label=_("Raw JSON"),
        required=False,
        help_text=_("An object of arguments. If you fill this in, the fields above are ignored."),
    )
    understood = forms.BooleanField(label=_("Run it for real"))

    def clean_raw(self) -> JSON | None:
        if not isinstance(raw := self.cleaned_data["raw"], dict | None):
            raise forms.ValidationError(_('Enter an object, such as {"name": "value"}.'))
        return raw


class Console:
    def __init__(
        self,
        site: AdminSite,
        registry: Registry,
        entry: Entry,
        posted: QueryDict | None,
        request: HttpRequest,
    ) -> None:
        self._request, self._entry, self._data = request, entry, posted
        self._site = site
        self._posted = posted or QueryDict()
        self.transport = LocalTransport(registry, request, CLIENT)
        self._is_rehearsal = entry.tool.rehearse and "rehearse" in self._posted
        self._rehearsal: ToolRun | None = None
        self._present = partial(present_changes, viewer=Viewer(request), site=site, is_paged=False)
        # A page that has dropped its stream sends the form again, to learn how that run ended.
        self._is_cancelling = "stop" in self._posted
        if self._is_cancelling:
            self.transport.cancel()

    def context(self) -> dict[str, Any]:
        """Acts on what was posted, and describes the page that follows."""
        posted, entry = self._posted, self._entry
        run = RunForm(self._data)
        run.fields["understood"].required = not (
            entry.read_only or self._is_rehearsal or "asked" in posted
        )
        is_raw = bool(posted.get("raw", "").strip())
        followed = (self._request.GET if self._data is None else posted).get("call")
        schema = entry.tool.handler.contract.input_schema
        fields = SchemaForm(schema, self._data, is_ignored=is_raw or bool(followed))
        arguments = None
        if not followed and run.is_valid() and fields.is_valid():
            raw = run.cleaned_data["raw"]
            # As JSON text, in which a number keeps every digit.
            arguments = encode((raw or {}) if is_raw else fields.values())
        shown: JSON = {}
        if followed:
            shown = self._follow(followed)
        elif "asked" in posted:
            shown = self._answer(arguments)
        elif arguments is not None:
            form_id = posted.get("form_id") or secrets.token_hex(16)
            shown = self._call_once(form_id, {"arguments": arguments})
        return {
            "fields": fields,
            "run": run,
            "form_id": secrets.token_hex(16),
            "entry": entry,
            "is_rehearsal": self._is_rehearsal,
            "description": entry.tool.definition().get("description", ""),
            "refusal": Gate(self.transport.caller()).refusal(entry),
            "changes": self._changes(shown),
            **shown,
        }

    def _changes(self, shown: JSON) -> JSON | None:
        if self._is_rehearsal or "call_id" not in shown or not self._entry.records_changes:
            return None
        # The call's id has no index, but the tool's newest calls do.
        calls = primary(ToolCall).filter(tool=self._entry.tool.name).order_by("-started_at")
        if (call := calls.filter(call_id=shown["call_id"]).first()) is None:
            return None
        changes = changes_of(call)
        if not (changes["rows"] or changes["unlisted"] or shown.get("finished")):
            return None
        return self._present(changes["rows"], changes["unlisted"])

    def _answer(self, arguments: str | None) -> JSON:
        posted, asked = self._posted, self._posted.get("asked", "")
        try:
            state, requests = signing.loads(asked, salt=SALT)
        except signing.BadSignature:
            return {"error": _("The question was altered. Run the tool again.")}
        questions, replies = _replies(requests, posted)
        if arguments is None or replies is None:
            return {"asked": asked, "questions": questions.values()}
        params = {"arguments": arguments, "requestState": state, "inputResponses": replies}
        return self._call_once(state, params)

    def _call_once(self, form: str, params: JSON) -> JSON:
        # The Back button brings an old form back. With other arguments, it is another run.
        user = f"{tenants.current()} {self._request.user.pk}"
        run = f"{user} {self._entry.label} {self._is_rehearsal}"
        sent = f"{run} {form} {params['arguments']}"
        key = salted_hmac(SALT, sent, algorithm="sha256").hexdigest()[:32]
        shown = _once(key, partial(self._call, params))
        if self._is_cancelling:
            shown.pop("is_repeat", None)
        if (result := shown.pop("result", None)) is None:
            return shown
        if requests := result.get("inputRequests"):
            asked = signing.dumps([result["requestState"], requests], salt=SALT)
            return {**shown, "asked": asked, "questions": _questions(requests).values()}
        status = result.get("structuredContent")
        may_be_stored = self._entry.is_deferrable and isinstance(status, dict)
        if may_be_stored and (call := self._own_call(str(status.get("call_id", "")))):
            return {**shown, **self._standing(call)}
        return {**shown, **shown_result(result)}

    def _own_call(self, call_id: str) -> StoredCall | None:
        call = tasks.find_own(self.transport.caller(), call_id)
        return call if call and call.tool == self._entry.tool.name else None

    def _follow(self, call_id: str) -> JSON:
        """Looks at a call that was stored, and gives it any answer that was posted."""
        if (call := self._own_call(call_id)) is None:
            return {"notice": _("That call has expired, or is not yours.")}
        # An answer is for the question that its page showed, and not for a later one.
        if call.status == Status.INPUT_REQUIRED and self._posted.get("asked") == str(call.version):
            questions, replies = _replies(json.loads(call.questions), self._posted)
            if replies is None:
                return {**self._standing(call), "questions": questions.values()}
            lifecycle.answer(call, replies)
            call = self._own_call(call_id) or call
        return self._standing(call)

    def _standing(self, call: StoredCall) -> JSON:
        """What a client that follows the call would be told now."""
        task, shown = tasks.detailed(call), {"stored": call, "call_id": call.pk}
        if "result" in task:
            return {**shown, **shown_result(task["result"])}
        if requests := task.get("inputRequests"):
            return {**shown, "asked": str(call.version), "questions": _questions(requests).values()}
        if not call.is_open:
            return {**shown, "notice": call.message}
        may_see = self._request.user.has_perm("mcp_tools.view_storedcall")
        page = admin_url(self._site, "mcp_tools_storedcall_change", call.pk) if may_see else ""
        return {"stored": call, "waiting": tasks.describe(call), "stored_url": page}

    def _call(self, params: JSON) -> JSON:
        transport, params = self.transport, {"name": self._entry.tool.name, **params}
        handle = self._rehearse if self._is_rehearsal else dispatch
        outcome: JSON
        try:
            outcome = {"result": transport.send("tools/call", params, handle)}
        except Cancelled as error:
            outcome = {"notice": error.message}
        except MCPError as error:
            outcome = {"error": error.message}
        return {
            **outcome,
            "steps": shown_steps(transport.notifications),
            "call_id": transport.call_id,
            "rehearsed": self._rehearsed(),
        }

    def _rehearse(self, exchange: Exchange) -> Step:
        """In place of dispatch(): a run that always rolls back, and so needs nobody's consent."""
        caller, params = exchange.caller, exchange.message.params
        entry = caller.catalog.entry(caller.registry, self._entry.tool)
        self._rehearsal = ToolRun(exchange, entry, arguments_in(params))
        return Ready(self._rehearsal.rehearse())

    def _rehearsed(self) -> str:
        """As HTML, so that the cache gets nothing that the page does not show."""
        if not ((run := self._rehearsal) and run.shown):
            return ""
        rows, disclosure = run.shown.changes["rows"], Disclosure.of(run.entry, run.arguments)
        mask = partial(masked, every=rows, scrub=disclosure.scrub)
        shown = self._present(rows, run.shown.changes["unlisted"], mask=mask)
        if mail := describe_mail(run.shown, shown["seen"], disclosure):
            shown["notes"].append(" ".join(mail))
        return render_to_string("admin/mcp_tools/changes.html", {"changes": shown})


def _questions(requests: JSON, data: Any = None) -> JSON:
    return {
        key: {
            "message": request["params"]["message"],
            "url": request["params"].get("url", ""),
            "is_link": request["params"].get("url", "").startswith(("https://", "http://")),
            "form": SchemaForm(_fields_of(request["params"]), data, f"answer{index}"),
        }
        for index, (key, request) in enumerate(requests.items())
    }


def _replies(requests: JSON, posted: QueryDict) -> tuple[JSON, JSON | None]:
    """The questions as they were filled in, and the replies unless a form has errors."""
    action = posted.get("action", "cancel")
    questions = _questions(requests, posted if action == "accept" else None)
    if any(each["form"].errors for each in questions.values()):
        return questions, None
    replies: JSON = {key: {"action": action} for key in requests}
    if action == "accept":
        for key, question in questions.items():
            replies[key]["content"] = with_digits(question["form"].values())
    return questions, replies


def _fields_of(question: JSON) -> JSON:
    """A yes or no needs no field beside its buttons."""
    form: JSON = question.get("requestedSchema", {})
    return {} if form == YES_OR_NO else form


_IMAGE_TYPES = re.compile(r"image/(png|jpeg|gif|webp|avif|bmp)")
_JSON_TOKEN = re.compile(r'"[^"\\]*(?:\\.[^"\\]*)*"|\[\s*\]|\{\s*\}|[\[\]{},:]|[^\s"\[\]{},:]+')


def shown_result(result: JSON) -> JSON:
    structured = result.get("structuredContent")
    # Where the text is the structured result over again, show it once.
    repeated = json_text(structured)
    blocks = [block for block in result["content"] if block.get("text") != repeated]
    if blocks and _repeats(structured, blocks[0]):
        structured = None
    if not structured:
        blocks = result["content"]
    return {
        "finished": True,
        "failed": result.get("isError"),
        "blocks": [_shown(block) for block in blocks],
        "structured": structured is not None and pretty(structured),
    }


def shown_steps(notifications: list[JSON]) -> list[str]:
    """Progress and log messages, one line each, in the order in which they came."""
    return [_step(each["params"]) for each in notifications]


def _step(params: JSON) -> str:
    if "level" in params:
        data = params["data"]
        return f"{params['level']}: {data if isinstance(data, str) else json_text(data)}"
    total = f" / {params['total']}" if params.get("total") else ""
    return f"{params['progress']}{total} {params.get('message', '')}".rstrip()


def _repeats(structured: Any, block: JSON) -> bool:
    if not (isinstance(structured, dict) and structured.keys() == {"result"}):
        return False
    return block.get("text") in (structured["result"], json_text(structured["result"]))


def _shown(block: JSON) -> JSON:
    if block["type"] == "resource_link" and block["uri"].startswith(("https://", "http://")):
        return {"link": block}
    if block["type"] == "image" and _IMAGE_TYPES.fullmatch(block["mimeType"]):
        return {"image": block}
    if block["type"] == "resource":
        resource = block["resource"]
        name = unquote(resource["uri"].removeprefix("file:///"))
        return {"file": {**resource, "name": name, "text": _indented(resource.get("text", ""))}}
    return {"text": _indented(block["text"]) if block["type"] == "text" else pretty(block)}


def _indented(text: str) -> str:
    """Changes only the white space of JSON. Encoding it again would round long numbers."""
    try:
        if not isinstance(json.loads(text), dict | list):
            return text
    except (ValueError, RecursionError):
        return text
    parts, depth = [], 0
    for token in _JSON_TOKEN.findall(text):
        if token in ("]", "}"):
            depth -= 1
            parts.append("\n" + "  " * depth)
        parts.append(": " if token == ":" else token)
        if token in ("[", "{"):
            depth += 1
        if token in ("[", "{", ","):
            parts.append("\n" + "  " * depth)
    return "".join(parts)


RESULT_LIFETIME = 300
PATIENCE = 30  # Seconds that a repeat waits for the first to end.


def _once(key: str, run: Callable[[], JSON]) -> JSON:
    """The outcome of run(), or that of the earlier run with this key."""
    try:
        if not SpentState.claim(key):
            return _earlier_outcome(key)
    except Locked:
        return {"error": gettext("The tool has not run, because the database is busy. Try again.")}
    outcome = run()
    with suppress(Exception):  # If the cache is down, a repeat still gets the summary.
        cache.set(_cache_key(key), seal(json.dumps(outcome, default=str)), RESULT_LIFETIME)
    with suppress(DatabaseError):  # The tool has run, so its result must be shown.
        primary(SpentState).filter(nonce=key).update(outcome=_summary(outcome))
    return outcome


def _earlier_outcome(key: str) -> JSON:
    ended = primary(SpentState).filter(nonce=key).exclude(outcome="")
    deadline = time.monotonic() + PATIENCE
    while (row := ended.first()) is None:
        if time.monotonic() > deadline:
            notice = gettext(
                "The run has not ended, or its server was stopped. Look for it under Calls."
            )
            return {"notice": notice, "is_repeat": True}
        time.sleep(0.1)
    outcome = None
    with suppress(Exception):
        outcome = json.loads(unseal(cache.get(_cache_key(key))))
    return {**(outcome or {"notice": row.outcome}), "is_repeat": True}


def _summary(outcome: JSON) -> str:
    if "notice" in outcome:
        return str(outcome["notice"])
    if "error" in outcome or outcome["result"].get("isError"):
        return gettext("The run failed. Calls shows why.")
    if "inputRequests" in outcome["result"]:
        return gettext("The run stopped to ask a question. Run the tool again to answer it.")
    return gettext("The run succeeded. Its result is no longer kept.")


def _cache_key(key: str) -> str:
    return f"mcp_tools.console.{key}"


CONTENT_TYPE = "application/x-ndjson"
TEMPLATE = "admin/mcp_tools/toolsetting/console.html"
TICK = 0.1  # Seconds between lines. WSGI learns that the browser has gone only by writing to it.

logger = logging.getLogger("mcp_tools")


def stream(
    request: HttpRequest, open_console: Callable[[HttpRequest], Console]
) -> StreamingHttpResponse:
    lines = _Run(request, open_console).lines()
    body = _paced_async(lines) if isinstance(request, ASGIRequest) else _paced(lines)
    return StreamingHttpResponse(
        body, headers={**event_reply().headers, "Content-Type": CONTENT_TYPE}
    )


class _Run:
    def __init__(
        self, request: HttpRequest, open_console: Callable[[HttpRequest], Console]
    ) -> None:
        self._pass = SitePass(SiteRequest(request), lambda each: self._render(each.request))
        self._open_console = open_console
        self._user_id, self._script_prefix = request.user.pk, get_script_prefix()
        self._console: Console | None = None
        self._is_dropped = False
        self._ending = {"error": gettext("The console failed. Calls shows whether the tool ran.")}

    def lines(self) -> Generator[bytes, None, None]:
        """Never blocks, so that it serves an event loop too."""
        thread = threading.Thread(target=self._send, name="mcp-console", daemon=True)
        thread.start()
        sent = 0
        try:
            while thread.is_alive():
                fresh = self._console.transport.notifications[sent:] if self._console else []
                sent += len(fresh)
                yield _line({"steps": shown_steps(fresh)})
            yield _line(self._ending)
        finally:
            self._is_dropped = True
            if self._console:
                self._console.transport.cancel()

    def _send(self) -> None:
        set_script_prefix(self._script_prefix)
        try:
            self._pass.send()
            if self._pass.outcome.done():
                self._ending = {"html": self._pass.outcome.result()}
            else:
                refused = gettext("The tool has not run, as the site answered %s.")
                self._ending = {"error": refused % describe(self._pass.reply)}
        except Exception:
            logger.exception("The console failed.")
        finally:
            connections.close_all()

    def _render(self, request: HttpRequest) -> str:
        if request.user.pk != self._user_id:
            raise PermissionDenied("The user has signed out.")
        self._console = console = self._open_console(request)
        if self._is_dropped:
            console.transport.cancel()
        return render_to_string(TEMPLATE, console.context(), request)


def _line(message: JSON) -> bytes:
    return json.dumps(message).encode() + b"\n"


def _paced(lines: Generator[bytes, None, None]) -> Iterator[bytes]:
    with closing(lines):
        for line in lines:
            yield line
            time.sleep(TICK)


async def _paced_async(lines: Generator[bytes, None, None]) -> AsyncIterator[bytes]:
    with closing(lines):
        for line in lines:
            yield line
            await asyncio.sleep(TICK)
