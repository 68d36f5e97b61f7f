"""The MCP methods. Each gives a result, or the call or stream that will lead to one."""

from collections.abc import Callable, Iterable
from functools import partial
from operator import attrgetter
from typing import TYPE_CHECKING

from django.utils.translation import get_language

from mcp_tools.calls import limits
from mcp_tools.calls.access import Gate
from mcp_tools.calls.callers import Caller
from mcp_tools.calls.pipeline import ToolRun, find_run
from mcp_tools.calls.reads import Completion, Read
from mcp_tools.conf import get_settings
from mcp_tools.declarations.prompts import Prompt
from mcp_tools.declarations.resources import Resource
from mcp_tools.protocol import JSON, downgrades
from mcp_tools.protocol.clients import read_log_level
from mcp_tools.protocol.errors import InvalidParams, MethodNotFound, quoted
from mcp_tools.protocol.messages import Listing, check_size, is_id, optional, required
from mcp_tools.protocol.numbers import decode
from mcp_tools.protocol.revisions import REVISIONS
from mcp_tools.protocol.tasks import EXTENSION
from mcp_tools.server import call_tools, following, tasks
from mcp_tools.server.responses import server_info
from mcp_tools.server.streams import Stream
from mcp_tools.sessions import cancellation, store, subscriptions
from mcp_tools.stored import submission

if TYPE_CHECKING:
    from mcp_tools.server.request import MCPRequest

Run = ToolRun | Read
Step = JSON | Listing | Run | Stream


def dispatch(request: "MCPRequest") -> Step:
    caller, message = request.caller, request.message
    if message.id is None:
        request_id = message.params.get("requestId", "")
        if message.method == "notifications/cancelled" and caller.session and is_id(request_id):
            limits.throttle_upkeep(caller.identity, "cancellations")
            cancellation.cancel(caller.session, request_id)
        return {}
    needs_stream = message.method in ("subscriptions/listen", "resources/subscribe")
    if message.method not in caller.revision.methods or (needs_stream and not caller.can_stream):
        raise MethodNotFound(
            f"The method {quoted(message.method)} is not available.",
            status=200 if caller.revision.has_sessions else 404,
        )
    if message.method != "tools/call":  # Which asks for its own scope, and audits a refusal.
        caller.require_scope()
    return _METHODS[message.method](request, message.params)


def listen_to_session(request: "MCPRequest") -> Stream:
    """Takes the place of dispatch() for a session's own stream, which no message asks for."""
    return Stream.of_session(request.caller, request.outbox)


def _introduction(caller: Caller) -> JSON:
    changes = {"listChanged": True} if caller.can_stream else {}
    capabilities: JSON = {"tools": changes}
    if caller.can_stream:
        capabilities["logging"] = {}
    if caller.registry.prompts:
        capabilities.update(prompts=changes, completions={})
    if caller.registry.resources:
        capabilities.update(resources={**changes, "subscribe": caller.can_stream}, completions={})
    if caller.revision.has_tasks:  # Always, as staff may require approval of any tool.
        capabilities["extensions"] = {EXTENSION: {}}
    introduction: JSON = {"capabilities": capabilities}
    if instructions := caller.registry.instructions:
        introduction["instructions"] = instructions
    return introduction


def _initialize(request: "MCPRequest", params: JSON) -> JSON:
    caller = request.caller
    request.transport.open_session(caller)
    return {
        "protocolVersion": caller.revision.name,
        "serverInfo": server_info(caller.registry),
        **_introduction(caller),
    }


def _discover(request: "MCPRequest", params: JSON) -> JSON:
    return {"supportedVersions": list(reversed(REVISIONS)), **_introduction(request.caller)}


def _list_tools(request: "MCPRequest", params: JSON) -> Listing:
    _refuse_cursor(params)
    caller, language = request.caller, get_language()
    if caller.registry.listing == "search":
        from mcp_tools.server import search

        return Listing("tools", search.listed_tools(caller))
    entries = Gate(caller).tools()
    if any(entry.is_deferrable for entry in entries):
        entries = sorted(entries + call_tools.entries(caller.registry), key=attrgetter("tool.name"))
    definitions = (entry.encoded(caller.revision, language) for entry in entries)
    return Listing("tools", list(filter(None, definitions)))


def _list_prompts(request: "MCPRequest", params: JSON) -> JSON:
    return {"prompts": _definitions(request, request.caller.registry.prompts.values())}


def _list_resources(request: "MCPRequest", params: JSON) -> JSON:
    resources = request.caller.registry.resources.values()
    return {"resources": _definitions(request, (r for r in resources if not r.template.names))}


def _list_templates(request: "MCPRequest", params: JSON) -> JSON:
    resources = request.caller.registry.resources.values()
    return {"resourceTemplates": _definitions(request, (r for r in resources if r.template.names))}


def _definitions(request: "MCPRequest", declarations: Iterable[Prompt | Resource]) -> list[JSON]:
    _refuse_cursor(request.message.params)
    allowed = sorted(filter(Gate(request.caller).allows, declarations), key=lambda each: each.name)
    return [downgrades.definition(each.definition(), request.caller.revision) for each in allowed]


def _refuse_cursor(params: JSON) -> None:
    if params.get("cursor"):
        raise InvalidParams("This server never gives out cursors: each list is one page.")


def arguments_in(params: JSON) -> JSON:
    arguments = params.get("arguments")
    if isinstance(arguments, str):  # The whole object, sent as JSON text.
        check_size(arguments.encode(), get_settings().MAX_VALUES)
        try:
            params = {"arguments": decode(arguments.encode() or b"{}")}
        except ValueError as error:
            message = f'"arguments" must be an object, and its text is not valid JSON: {error}.'
            raise InvalidParams(message, status=400) from None
    return optional(params, "arguments", dict) or {}


def _call_tool(request: "MCPRequest", params: JSON) -> Step:
    name, arguments = required(params, "name", str), arguments_in(params)
    registry = request.caller.registry
    if name not in registry.tools and (entry := call_tools.find(registry, name)):
        return call_tools.call(request, entry, arguments)
    if registry.listing == "search":
        from mcp_tools.server import search

        run = search.find_run(request, name, arguments)
    else:
        run = find_run(request, name, arguments)
    if isinstance(run, ToolRun) and run.entry.is_deferrable:
        run.store = partial(submission.store, reply=partial(following.reply_to_call, request))
    return run


def _get_prompt(request: "MCPRequest", params: JSON) -> Step:
    prompt = Gate(request.caller).prompt(required(params, "name", str))
    return Read(request, prompt, arguments_in(params), prompt.result)


def _read_resource(request: "MCPRequest", params: JSON) -> Step:
    uri, gate = required(params, "uri", str), Gate(request.caller)
    resource, values = gate.resource(uri)
    encode = partial(resource.result, uri=uri)
    return Read(request, resource, values, encode, gate.no_resource(uri))


def _complete(request: "MCPRequest", params: JSON) -> Step:
    caller, gate = request.caller, Gate(request.caller)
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
    return Completion(request, target, name, typed, others)


def _set_log_level(request: "MCPRequest", params: JSON) -> JSON:
    level = read_log_level(params.get("level"))
    if request.caller.session:
        store.set_log_level(request.caller.session, level)
    return {}


def _subscribe(request: "MCPRequest", params: JSON) -> JSON:
    if request.caller.session:
        subscriptions.subscribe(
            request.caller, request.caller.session, required(params, "uri", str)
        )
    return {}


def _unsubscribe(request: "MCPRequest", params: JSON) -> JSON:
    if request.caller.session:
        subscriptions.unsubscribe(request.caller.session, required(params, "uri", str))
    return {}


def _listen(request: "MCPRequest", params: JSON) -> Stream:
    return Stream.requested(request.caller, request.outbox, request.message)


_METHODS: dict[str, Callable[["MCPRequest", JSON], Step]] = {
    "completion/complete": _complete,
    "initialize": _initialize,
    "logging/setLevel": _set_log_level,
    "ping": lambda request, params: {},
    "prompts/get": _get_prompt,
    "prompts/list": _list_prompts,
    "resources/list": _list_resources,
    "resources/read": _read_resource,
    "resources/subscribe": _subscribe,
    "resources/templates/list": _list_templates,
    "resources/unsubscribe": _unsubscribe,
    "server/discover": _discover,
    "subscriptions/listen": _listen,
    "tasks/cancel": tasks.cancel,
    "tasks/get": tasks.get,
    "tasks/update": tasks.update,
    "tools/call": _call_tool,
    "tools/list": _list_tools,
}
