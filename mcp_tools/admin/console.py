"""Try it: runs a tool as the signed-in staff user, on the path that a client's call takes."""

import re
from typing import Any

from django import forms
from django.core import signing
from django.http import HttpRequest
from django.utils.translation import gettext_lazy as _

from mcp_tools.admin.base import pretty
from mcp_tools.admin.schema_forms import JSONField, SchemaForm
from mcp_tools.calls.access import Gate
from mcp_tools.calls.catalog import Entry
from mcp_tools.declarations.forms import YES_OR_NO
from mcp_tools.declarations.registry import Registry
from mcp_tools.declarations.results import json_text
from mcp_tools.protocol import JSON
from mcp_tools.protocol.clients import Client
from mcp_tools.protocol.errors import MCPError
from mcp_tools.protocol.numbers import encode, with_digits
from mcp_tools.server.local import LocalTransport

CLIENT = Client("Django admin", capabilities={"elicitation": {"form": {}, "url": {}}})
SALT = "mcp_tools.console"

_IMAGE_TYPES = re.compile(r"image/(png|jpeg|gif|webp|avif|bmp)")


class RunForm(forms.Form):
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
    def __init__(self, request: HttpRequest, registry: Registry, entry: Entry) -> None:
        self._request, self._entry = request, entry
        self._transport = LocalTransport(registry, request, CLIENT)

    def context(self) -> dict[str, Any]:
        posted, entry = self._request.POST, self._entry
        data = posted if self._request.method == "POST" and "asked" not in posted else None
        run = RunForm(data)
        if entry.read_only:
            del run.fields["understood"]
        can_run = run.is_valid()
        raw = run.cleaned_data.get("raw") if run.is_bound else None
        schema = entry.tool.handler.contract.input_schema
        fields = SchemaForm(schema, None if posted.get("raw", "").strip() else data)
        outcome: JSON = {}
        if "asked" in posted:
            outcome = self._answer()
        elif can_run and (raw is not None or fields.is_valid()):
            # As JSON text, in which a number keeps every digit.
            outcome = self._call({"arguments": encode(fields.values() if raw is None else raw)})
        return {
            "fields": fields,
            "run": run,
            "entry": entry,
            "description": entry.tool.definition().get("description", ""),
            "refusal": Gate(self._transport.caller()).refusal(entry),
            **outcome,
        }

    def _answer(self) -> JSON:
        posted = self._request.POST
        try:
            params, requests = signing.loads(posted["asked"], salt=SALT)
        except signing.BadSignature:
            return {"error": _("The question was altered. Run the tool again.")}
        action = posted.get("action", "cancel")
        questions = _questions(requests, posted if action == "accept" else None)
        replies = {key: {"action": action} for key in requests}
        if action == "accept":
            if not all(question["form"].is_valid() for question in questions.values()):
                return {"asked": posted["asked"], "questions": questions.values()}
            for key, question in questions.items():
                replies[key]["content"] = with_digits(question["form"].values())
        return self._call({**params, "inputResponses": replies})

    def _call(self, params: JSON) -> JSON:
        try:
            result = self._transport.send("tools/call", {"name": self._entry.tool.name, **params})
        except MCPError as error:
            return {"error": error.message}
        along_the_way = {
            "progress": self._transport.sent("progress"),
            "logs": self._transport.sent("message"),
        }
        if requests := result.get("inputRequests"):
            retry = {"arguments": params["arguments"], "requestState": result["requestState"]}
            asked = signing.dumps([retry, requests], salt=SALT)
            return {**along_the_way, "asked": asked, "questions": _questions(requests).values()}
        structured = result.get("structuredContent")
        # Where the text is the structured result over again, show it once.
        blocks = [b for b in result["content"] if b.get("text") != json_text(structured)]
        if blocks and _repeats(structured, blocks[0]):
            structured = None
        return {
            **along_the_way,
            "finished": True,
            "failed": result.get("isError"),
            "blocks": [_shown(block) for block in (blocks if structured else result["content"])],
            "structured": structured is not None and pretty(structured),
        }


def _questions(requests: JSON, data: Any = None) -> JSON:
    return {
        key: {
            "message": request["params"]["message"],
            "url": (url := request["params"].get("url", "")),
            "is_link": url.startswith(("https://", "http://")),
            "form": SchemaForm(_fields_of(request["params"]), data, f"answer{index}"),
        }
        for index, (key, request) in enumerate(requests.items())
    }


def _fields_of(question: JSON) -> JSON:
    """A yes or no needs no field beside its buttons."""
    form: JSON = question.get("requestedSchema", {})
    return {} if form == YES_OR_NO else form


def _repeats(structured: Any, block: JSON) -> bool:
    if not (isinstance(structured, dict) and structured.keys() == {"result"}):
        return False
    return block.get("text") in (structured["result"], json_text(structured["result"]))


def _shown(block: JSON) -> JSON:
    if block["type"] == "resource_link" and block["uri"].startswith(("https://", "http://")):
        return {"link": block}
    if block["type"] == "image" and _IMAGE_TYPES.fullmatch(block["mimeType"]):
        return {"image": block}
    return {"text": block["text"] if block["type"] == "text" else pretty(block)}
