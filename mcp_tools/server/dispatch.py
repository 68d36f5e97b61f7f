"""The MCP methods. Each gives a result, or a step that will lead to one."""

from collections.abc import Callable, Iterable
from functools import partial

from django.utils.translation import get_language

from mcp_tools import sessions
from mcp_tools.calls import limits
from mcp_tools.calls.access import Gate
from mcp_tools.calls.callers import Caller
from mcp_tools.calls.pipeline import ToolRun, find_run
from mcp_tools.calls.reads import Completion, Read
from mcp_tools.conf import get_settings
from mcp_tools.declarations import skills
from mcp_tools.declarations.resources import Prompt, Resource
from mcp_tools.protocol import JSON, revisions
from mcp_tools.protocol.clients import EXTENSION, UI_EXTENSION, UI_TYPE, read_log_level
from mcp_tools.protocol.errors import InvalidParams, MethodNotFound, quoted
from mcp_tools.protocol.messages import Listing, check_size, is_id, optional, required
from mcp_tools.protocol.numbers import decode
from mcp_tools.protocol.revisions import REVISIONS
from mcp_tools.server import tasks
from mcp_tools.server.exchange import Exchange, Result
from mcp_tools.server.responses import server_info
from mcp_tools.server.steps import Calling, Listening, Ready, Running, Step
from mcp_tools.server.streams import Stream

Handle = Callable[[Exchange], Step]


def dispatch(exchange: Exchange) -> Step:
    caller, message = exchange.caller, exchange.message
    if message.id is None:
        request_id = message.params.get("requestId", "")
        if message.method == "notifications/cancelled" and caller.session and is_id(request_id):
            limits.throttle_upkeep(caller.identity, "cancellations")
            sessions.cancel_request(caller.session, request_id)
        return Ready({})
    needs_stream = message.method in ("subscriptions/listen", "resources/subscribe")
    if message.method not in caller.revision.methods or (needs_stream and not caller.can_stream):
        raise MethodNotFound(
            f"The method {quoted(message.method)} is not available.",
            status=200 if caller.revision.has_sessions else 404,
        )
    if message.method != "tools/call":  # Which asks for its own scope, and audits a refusal.
        caller.require_scope()
    if begin := _STEPS.get(message.method):
        return begin(exchange, message.params)
    return Ready(_RESULTS[message.method](exchange, message.params))


def listen_to_session(exchange: Exchange) -> Step:
    """Takes the place of dispatch() for a session's own stream, which no message asks for."""
    return Listening(exchange, Stream.of_session(exchange.caller, exchange.outbox))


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
    if skills.skills_of(caller.registry):
        capabilities.setdefault("resources", changes)
        capabilities.setdefault("extensions", {})[skills.EXTENSION] = {"directoryRead": True}
    if caller.has_ui:  # Views are read as resources, though none is listed.
        capabilities.setdefault("resources", {})
        capabilities.setdefault("extensions", {})[UI_EXTENSION] = {"mimeTypes": [UI_TYPE]}
    introduction: JSON = {"capabilities": capabilities}
    if instructions := caller.registry.instructions:
        introduction["instructions"] = instructions
    return introduction


def _initialize(exchange: Exchange, params: JSON) -> JSON:
    caller = exchange.caller
    exchange.transport.open_session(caller)
    return {
        "protocolVersion": caller.revision.name,
        "serverInfo": server_info(caller.registry),
        **_introduction(caller),
    }


def _discover(exchange: Exchange, params: JSON) -> JSON:
    return {"supportedVersions": list(reversed(REVISIONS)), **_introduction(exchange.caller)}


def _list_tools(exchange: Exchange, params: JSON) -> Listing:
    _refuse_cursor(params)
    gate, language = Gate(exchange.caller), get_language()
    definitions = (gate.encoded(entry, language) for entry in gate.tools())
    return Listing("tools", list(filter(None, definitions)))


def _list_prompts(exchange: Exchange, params: JSON) -> JSON:
    return {"prompts": _definitions(exchange, exchange.caller.registry.prompts.values())}


def _list_resources(exchange: Exchange, params: JSON) -> JSON:
    registry = exchange.caller.registry
    resources = [each for each in registry.resources.values() if not each.template.names]
    resources += [skill.files[skills.MAIN] for skill in skills.skills_of(registry).values()]
    return {"resources": _definitions(exchange, resources)}


def _list_templates(exchange: Exchange, params: JSON) -> JSON:
    resources = exchange.caller.registry.resources.values()
    return {"resourceTemplates": _definitions(exchange, (r for r in resources if r.template.names))}


def _list_skills(exchange: Exchange, params: JSON) -> JSON:
    return {"skills": _definitions(exchange, skills.skills_of(exchange.caller.registry).values())}


def _get_skill(exchange: Exchange, params: JSON) -> JSON:
    place = skills.locate(exchange.caller.registry, uri := required(params, "uri", str))
    if place and place[1] == skills.MAIN and Gate(exchange.caller).allows(place[0]):
        return {"skill": place[0].definition()}
    raise InvalidParams(f"Unknown skill: {quoted(uri)}. Give a URI from skills/list.")


def _read_directory(exchange: Exchange, params: JSON) -> JSON:
    _refuse_cursor(params)
    place = skills.locate(exchange.caller.registry, uri := required(params, "uri", str))
    if place and Gate(exchange.caller).allows(place[0]):
        skill, path = place
        if children := skill.children(path.removesuffix("/")):
            return {"resources": children}
    raise InvalidParams(f"Unknown directory: {quoted(uri)}.")


def _definitions(
    exchange: Exchange, declarations: Iterable[Prompt | Resource | skills.Skill]
) -> list[JSON]:
    _refuse_cursor(exchange.message.params)
    allowed = sorted(filter(Gate(exchange.caller).allows, declarations), key=lambda each: each.name)
    return [revisions.definition(each.definition(), exchange.caller.revision) for each in allowed]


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


def _call_tool(exchange: Exchange, params: JSON) -> Step:
    run = find_run(exchange, required(params, "name", str), arguments_in(params)).destination()
    return Calling(exchange, run) if isinstance(run, ToolRun) else Ready(run)


def _get_prompt(exchange: Exchange, params: JSON) -> Step:
    prompt = Gate(exchange.caller).prompt(required(params, "name", str))
    return Running(exchange, Read(exchange, prompt, arguments_in(params), prompt.result))


def _read_resource(exchange: Exchange, params: JSON) -> Step:
    uri, gate = required(params, "uri", str), Gate(exchange.caller)
    resource, values = gate.resource(uri)
    encode = partial(resource.result, uri=uri)
    return Running(exchange, Read(exchange, resource, values, encode, gate.no_resource(uri)))


def _complete(exchange: Exchange, params: JSON) -> Step:
    caller, gate = exchange.caller, Gate(exchange.caller)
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
    return Running(exchange, Completion(exchange, target, name, typed, others))


def _set_log_level(exchange: Exchange, params: JSON) -> JSON:
    level = read_log_level(params.get("level"))
    if exchange.caller.session:
        sessions.set_log_level(exchange.caller.session, level)
    return {}


def _subscribe(exchange: Exchange, params: JSON) -> JSON:
    if exchange.caller.session:
        sessions.subscribe(exchange.caller, exchange.caller.session, required(params, "uri", str))
    return {}


def _unsubscribe(exchange: Exchange, params: JSON) -> JSON:
    if exchange.caller.session:
        sessions.unsubscribe(exchange.caller.session, required(params, "uri", str))
    return {}


def _listen(exchange: Exchange, params: JSON) -> Step:
    return Listening(exchange, Stream.requested(exchange.caller, exchange.outbox, exchange.message))


_STEPS: dict[str, Callable[[Exchange, JSON], Step]] = {
    "completion/complete": _complete,
    "prompts/get": _get_prompt,
    "resources/read": _read_resource,
    "subscriptions/listen": _listen,
    "tools/call": _call_tool,
}
_RESULTS: dict[str, Callable[[Exchange, JSON], Result]] = {
    "initialize": _initialize,
    "logging/setLevel": _set_log_level,
    "ping": lambda exchange, params: {},
    "prompts/list": _list_prompts,
    "resources/directory/read": _read_directory,
    "resources/list": _list_resources,
    "resources/subscribe": _subscribe,
    "resources/templates/list": _list_templates,
    "resources/unsubscribe": _unsubscribe,
    "server/discover": _discover,
    "skills/get": _get_skill,
    "skills/list": _list_skills,
    "tasks/cancel": tasks.cancel,
    "tasks/get": tasks.get,
    "tasks/update": tasks.update,
    "tools/list": _list_tools,
}
