"""The MCP methods. Each gives a result, or the call or stream that will lead to one."""

from collections.abc import Callable, Iterable
from contextlib import suppress
from functools import partial

from mcp_types import SERVER_INFO_META_KEY
from pydantic_core import from_json

from mcp_tools.calls import failures, limits
from mcp_tools.calls.access import Gate
from mcp_tools.calls.callers import Caller
from mcp_tools.declarations.prompts import Prompt
from mcp_tools.declarations.resources import Resource
from mcp_tools.protocol import JSON, downgrades
from mcp_tools.protocol.clients import read_log_level
from mcp_tools.protocol.errors import InvalidParams, MCPError, MethodNotFound, quoted
from mcp_tools.protocol.messages import Listing, is_id, optional, required
from mcp_tools.protocol.revisions import REVISIONS
from mcp_tools.server import relay, subscriptions
from mcp_tools.server.calls import Call
from mcp_tools.server.links import Link
from mcp_tools.server.subscriptions import Stream
from mcp_tools.server.tool_calls import call_tool
from mcp_tools.sessions import store as sessions

Step = JSON | Listing | Call | Stream

# Lists differ by user and change at the flip of a switch, so clients should not keep them.
_CACHE_HINTS = {"ttlMs": 0, "cacheScope": "private"}
_CACHEABLE = {
    *("server/discover", "tools/list", "prompts/list"),
    *("resources/list", "resources/templates/list", "resources/read"),
}


def dispatch(link: Link) -> Step:
    caller, request = link.caller, link.request
    if request.id is None:
        request_id = request.params.get("requestId", "")
        if request.method == "notifications/cancelled" and caller.session and is_id(request_id):
            relay.cancel(caller.session, request_id)
        return {}
    needs_stream = request.method in ("subscriptions/listen", "resources/subscribe")
    if request.method not in caller.revision.methods or (needs_stream and not caller.can_stream):
        raise MethodNotFound(
            f"The method {quoted(request.method)} is not available.",
            status=200 if caller.revision.has_sessions else 404,
        )
    if request.method != "tools/call":  # Which asks for its own scope, and audits a refusal.
        caller.require_scope()
    return _METHODS[request.method](link, request.params)


def common_fields(caller: Caller, method: str, *, complete: bool = True) -> JSON:
    """What the stateless revision adds to each result."""
    if caller.revision.has_sessions:
        return {}
    return {
        "resultType": "complete" if complete else "input_required",
        "_meta": {SERVER_INFO_META_KEY: _server_info(caller)},
        **(_CACHE_HINTS if complete and method in _CACHEABLE else {}),
    }


def _server_info(caller: Caller) -> JSON:
    return {"name": caller.registry.name, "version": caller.registry.version}


def _introduction(caller: Caller) -> JSON:
    changes = {"listChanged": True} if caller.can_stream else {}
    capabilities: JSON = {"tools": changes}
    if caller.can_stream:
        capabilities["logging"] = {}
    if caller.registry.prompts:
        capabilities.update(prompts=changes, completions={})
    if caller.registry.resources:
        capabilities.update(resources={**changes, "subscribe": caller.can_stream}, completions={})
    instructions = caller.registry.instructions
    return {
        "capabilities": capabilities,
        **({"instructions": instructions} if instructions else {}),
    }


def _initialize(link: Link, params: JSON) -> JSON:
    caller = link.caller
    greeting = {"protocolVersion": caller.revision.name, "serverInfo": _server_info(caller)}
    return {**greeting, **_introduction(caller)}


def _discover(link: Link, params: JSON) -> JSON:
    return {"supportedVersions": list(reversed(REVISIONS)), **_introduction(link.caller)}


def _list_tools(link: Link, params: JSON) -> Listing:
    _refuse_cursor(params)
    return Listing("tools", Gate(link.caller).tools())


def _list_prompts(link: Link, params: JSON) -> JSON:
    return {"prompts": _definitions(link, link.caller.registry.prompts.values())}


def _list_resources(link: Link, params: JSON) -> JSON:
    resources = link.caller.registry.resources.values()
    return {"resources": _definitions(link, (r for r in resources if not r.template.names))}


def _list_templates(link: Link, params: JSON) -> JSON:
    resources = link.caller.registry.resources.values()
    return {"resourceTemplates": _definitions(link, (r for r in resources if r.template.names))}


def _definitions(link: Link, declarations: Iterable[Prompt | Resource]) -> list[JSON]:
    _refuse_cursor(link.request.params)
    allowed = sorted(filter(Gate(link.caller).allows, declarations), key=lambda each: each.name)
    return [downgrades.definition(each.definition(), link.caller.revision) for each in allowed]


def _refuse_cursor(params: JSON) -> None:
    if params.get("cursor"):
        raise InvalidParams("This server never gives out cursors: each list is one page.")


def _arguments(params: JSON) -> JSON:
    arguments = params.get("arguments")
    if isinstance(arguments, str):  # The whole object, sent as JSON text.
        with suppress(ValueError):
            params = {"arguments": from_json(arguments or "{}", allow_inf_nan=False)}
    return optional(params, "arguments", dict) or {}


def _call_tool(link: Link, params: JSON) -> Step:
    return call_tool(link, required(params, "name", str), _arguments(params))


def _get_prompt(link: Link, params: JSON) -> Step:
    prompt = Gate(link.caller).prompt(required(params, "name", str))
    return Call(link, prompt, _arguments(params), prompt.result).admit()


def _read_resource(link: Link, params: JSON) -> Step:
    uri, gate = required(params, "uri", str), Gate(link.caller)
    resource, values = gate.resource(uri)
    encode = partial(resource.result, uri=uri)
    return Call(link, resource, values, encode, gate.no_resource(uri)).admit()


def _complete(link: Link, params: JSON) -> JSON:
    caller, gate = link.caller, Gate(link.caller)
    reference, argument = required(params, "ref", dict), required(params, "argument", dict)
    target: Prompt | Resource | None
    if reference.get("type") == "ref/prompt":
        target = gate.prompt(required(reference, "name", str))
    else:
        target = caller.registry.resources.get(uri := required(reference, "uri", str))
        if target is None or not gate.allows(target):
            raise InvalidParams(f"Unknown resource template: {quoted(uri)}.")
    name, typed = required(argument, "name", str), optional(argument, "value", str) or ""
    if name not in target.arguments:
        raise InvalidParams(f"{target.name} has no argument {quoted(name)}.")
    others = optional(optional(params, "context", dict) or {}, "arguments", dict) or {}
    try:
        limits.throttle_user(caller.identity)
        with limits.call_slot(caller.identity):
            return {"completion": target.suggest(name, typed, others, caller.context())}
    except Exception as error:
        raise MCPError(failures.explain(error, target.name).message) from None


def _set_log_level(link: Link, params: JSON) -> JSON:
    level = read_log_level(params.get("level"))
    if link.caller.session:
        sessions.set_log_level(link.caller.session, level)
    return {}


def _subscribe(link: Link, params: JSON) -> JSON:
    if link.caller.session:
        subscriptions.subscribe(link.caller, link.caller.session, required(params, "uri", str))
    return {}


def _unsubscribe(link: Link, params: JSON) -> JSON:
    if link.caller.session:
        subscriptions.unsubscribe(link.caller.session, required(params, "uri", str))
    return {}


_METHODS: dict[str, Callable[[Link, JSON], Step]] = {
    "completion/complete": _complete,
    "initialize": _initialize,
    "logging/setLevel": _set_log_level,
    "ping": lambda link, params: {},
    "prompts/get": _get_prompt,
    "prompts/list": _list_prompts,
    "resources/list": _list_resources,
    "resources/read": _read_resource,
    "resources/subscribe": _subscribe,
    "resources/templates/list": _list_templates,
    "resources/unsubscribe": _unsubscribe,
    "server/discover": _discover,
    "subscriptions/listen": lambda link, params: Stream.requested(link),
    "tools/call": _call_tool,
    "tools/list": _list_tools,
}
