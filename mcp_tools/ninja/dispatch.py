"""A call of an operation: from its arguments to a request, and from the response to a result.

The operation's own auth callbacks always run. They find the caller signed in, and the headers that
the project gave for that caller, but never the MCP credential.
"""

from collections.abc import Iterator, Mapping
from functools import partial
from typing import Any
from uuid import UUID

from django.contrib.auth import get_user_model
from django.core.exceptions import NON_FIELD_ERRORS, PermissionDenied
from django.core.files import File
from django.http import QueryDict
from django.http.request import HttpHeaders
from django.urls import NoReverseMatch, get_script_prefix
from django.urls.converters import UUIDConverter
from django.utils.datastructures import MultiValueDict
from pydantic_core import to_json

from mcp_tools.calls import effects
from mcp_tools.declarations.context import Context
from mcp_tools.declarations.handlers import Bound
from mcp_tools.ninja.operations import JSON_BODY, Description, Operation
from mcp_tools.openapi.arguments import WHOLE_BODY, Layout, Parts
from mcp_tools.openapi.query_params import Parameter
from mcp_tools.openapi.responses import (
    Auth,
    Refusal,
    call_view,
    credential,
    keep_apart_in_caches,
    result_of,
    send,
)
from mcp_tools.openapi.secret_lookups import refusing_guesses
from mcp_tools.protocol import JSON
from mcp_tools.schemas.arguments import BLANKS, Tidier
from mcp_tools.schemas.errors import Misfit, dotted, refuse
from mcp_tools.schemas.results import json_text
from mcp_tools.secrets.policy import is_secret_key
from mcp_tools.secrets.results import current_mask
from mcp_tools.site.passes import SitePass, describe
from mcp_tools.site.requests import Form, SiteRequest, Target


class OperationContract:
    # A function may return any response, whatever its operation declares.
    output_schema, hides_arguments = None, False

    def __init__(self, operation: Operation, headers: Auth) -> None:
        self._operation, self._headers = operation, headers
        self._described = described = Description(operation)
        self._layout = Layout(
            operation.method,
            described.parameters,
            described.body,
            self._convert,
            needs_body=described.needs_body,
        )
        self.description, self.input_schema = operation.description, self._layout.input_schema
        self.is_recursive = "$defs" in self.input_schema

    def bind(self, arguments: JSON, context: Context) -> Bound:
        layout, schema, parts = self._layout, self._layout.schema, Parts()
        if self._operation.method == "patch":
            schema = layout.keeping(BLANKS, schema, arguments)
        tidier = Tidier(schema)
        arguments = tidier.tidy(arguments)
        layout.fill(parts, arguments, tidier.problems)
        tidier.problems += self._missing(arguments) + tidier.missing
        form = self._form(parts.body, tidier.problems) if self._described.is_form else None
        if tidier.problems:
            raise refuse(tidier.problems)
        layout.refuse_masks(parts.body)
        target = self._target(parts, form)
        return Bound(partial(self._call, context, arguments, parts, target), arguments)

    def tool_result(self, value: JSON) -> JSON:
        return value

    def _convert(self, name: str, text: str) -> Any:
        convert = self._operation.route.variables[name]
        # django-ninja's own leaves it as text, and its URL takes only one spelling.
        is_uuid = isinstance(getattr(convert, "__self__", None), UUIDConverter)
        return convert(str(UUID(text)) if is_uuid else text)

    def _missing(self, arguments: JSON) -> list[str]:
        """The API would say so too, but only after someone had approved the call."""
        names = self._layout.schema.get("required", ())
        return [f"{name}: Field required" for name in names if name not in arguments]

    def _form(self, body: JSON, problems: list[str]) -> Form:
        form, schemas = Form(QueryDict(mutable=True), MultiValueDict()), self._layout.body or {}
        arguments = {field: name for name, field in self._layout.fields.items()}
        for name, value in body.items():
            items = value if isinstance(value, list) else [value]
            schema = schemas.get("properties", {}).get(name, {})
            try:
                if name in self._operation.json_parts:
                    form.data[name] = json_text(value)
                elif value is None:
                    raise Misfit("A form has no null. Send a value, or leave the argument out.")
                elif items and all(isinstance(item, File) for item in items):
                    form.files.setlist(name, items)
                else:
                    for pair in Parameter(name, False, schema, is_validated=True).pairs(value):
                        form.data.appendlist(*pair)
            except Misfit as misfit:
                problems.append(f"{arguments.get(name, name)}: {misfit}")
        return form

    def _target(self, parts: Parts, form: Form | None) -> Target:
        operation, route = self._operation, self._operation.route
        try:
            path = route.path(parts.url)
        except NoReverseMatch:
            raise route.not_routed(parts.url) from None
        route.check(path, parts.url, operation.is_served_by)
        if form:
            body, content_type = form.body(), form.content_type
        elif self._described.needs_body or parts.body not in (None, {}):
            body, content_type = to_json(parts.body, fallback=str), JSON_BODY
        else:  # So that an optional body gets its default.
            body, content_type = b"", JSON_BODY
        path, query = get_script_prefix() + path.removeprefix("/"), parts.query.urlencode()
        return Target(operation.method, path, query, body, content_type, f"{JSON_BODY}, */*", form)

    def _call(self, context: Context, arguments: JSON, parts: Parts, target: Target) -> JSON:
        operation = self._operation
        if operation.method == "get":  # Staff may let it write, and it may yet be refused.
            effects.hold()
        request = _request_for(operation, context, target, credential(self._headers, context))
        url = request.build_absolute_uri().partition("?")[0]
        response = _visit(operation, request, arguments)
        arguments_for = partial(self._layout.arguments_for, arguments, dict(parts.query.lists()))
        try:
            return result_of(response, context.request, operation.method, url, arguments_for)
        except Refusal as refusal:
            if problems := list(self._problems_in(refusal.detail, arguments)):
                raise refuse(problems) from None
            raise Refusal(refusal.status_code, _without_boilerplate(refusal.detail)) from None

    def _problems_in(self, answer: Any, arguments: JSON) -> Iterator[str]:
        """Pydantic's errors, whichever key the API's handler has put them under."""
        for errors in answer.values() if isinstance(answer, dict) else [answer]:
            for error in errors if isinstance(errors, list) else ():
                if isinstance(error, dict) and "msg" in error:
                    path = _as_sent(self._argument_at(error.get("loc") or ()), arguments, error)
                    yield f"{dotted(path)}: {error['msg']}"

    def _argument_at(self, location: Any) -> tuple[Any, ...]:
        layout, (source, *path) = self._layout, location or [None]
        if source in ("path", "query"):
            parameters = layout.parameters.items()
            names = {p.name: name for name, p in parameters if p.in_url == (source == "path")}
        else:
            names = {field: name for name, field in layout.fields.items()}
            if source not in ("body", "form", "file"):
                path = list(location)
            elif path[:1] == [self._operation.body_name]:
                path = path[1:]
            if layout.body and layout.body.get("type") != "object":
                return WHOLE_BODY, *path
        return (names.get(path[0], path[0]), *path[1:]) if path else ()


def _as_sent(path: tuple[Any, ...], value: Any, error: JSON) -> tuple[Any, ...]:
    """Without the labels that pydantic gives a union's members, which are no arguments."""
    kept = []
    for depth, part in enumerate(path, 1):
        keys = range(len(value)) if isinstance(value, list) else value
        if isinstance(keys, dict | range) and part in keys:
            kept.append(part)
            value = value[part]
        elif depth == len(path) and isinstance(value, dict) and str(part).isidentifier():
            kept += [] if part == NON_FIELD_ERRORS else [part]  # A field that was not sent.
        elif depth == len(path) and error.get("type") == "missing":
            kept.append(part)
    return tuple(kept)


def _without_boilerplate(answer: Any) -> Any:
    """A problem in the form of RFC 9457 repeats its status in three ways."""
    if isinstance(answer, dict) and answer.get("detail") and "status" in answer:
        return {key: answer[key] for key in answer if key not in ("status", "title", "type")}
    return answer


class _Request(SiteRequest):
    """It stops its operation if the callbacks find anyone but the caller.

    django-ninja sets `auth` between the callbacks and the function, and has no other hook there.
    """

    is_in_view = is_in_callbacks = False

    def __setattr__(self, name: str, value: Any) -> None:
        if name == "auth" and self.is_in_view:
            _check_identity(self.signed_in, [self.user, value])
            self.is_in_callbacks = False
        super().__setattr__(name, value)


def _check_identity(caller: Any, found: list[Any]) -> None:
    from django.contrib.auth.models import AnonymousUser

    for user in found:
        if isinstance(user, AnonymousUser) and caller.is_authenticated:
            raise PermissionDenied(
                "The API did not accept your credential for it, and would have answered as it "
                "does to an anonymous visitor."
            )
        if isinstance(user, get_user_model()) and user.pk != caller.pk:
            raise PermissionDenied("The credential for this API is another user's.")


def _request_for(
    operation: Operation, context: Context, target: Target, headers: Mapping[str, str] | None
) -> SiteRequest:
    request = _Request(context.request, target)
    request.META.pop("HTTP_AUTHORIZATION", None)
    request.META |= HttpHeaders.to_wsgi_names(headers or {})
    request.sign_in(context.user, None)
    keep_apart_in_caches(request, context.user)
    _mask_credentials(operation, headers or {})
    return request


def _mask_credentials(operation: Operation, headers: Mapping[str, str]) -> None:
    """They may come from no row, and an API may repeat what it was sent."""
    keys = {"authorization", "cookie"}
    for callback in operation.callbacks:
        keys |= {str(getattr(callback, each, "")).lower() for each in ("header", "param_name")}
    if mask := current_mask():
        for name, value in headers.items():
            if name.lower() == "cookie":
                for cookie in value.split(";"):
                    mask.note(name, cookie.partition("=")[2])
            elif name.lower() in keys or is_secret_key(name):
                mask.note(name, value.rpartition(" ")[2])


def _visit(operation: Operation, request: SiteRequest, arguments: JSON) -> Any:
    def work(site_pass: SitePass[bool]) -> bool:
        request = site_pass.request
        if not operation.is_served_by(request.resolver_match.func):  # By request.urlconf, say.
            raise PermissionDenied("The site's middleware sent the request to another view.")

        def view() -> Any:
            with refusing_guesses(arguments, is_exempt=lambda: request.is_in_callbacks):
                return site_pass.view()

        request.is_in_view, request.is_in_callbacks = True, bool(operation.callbacks)
        try:
            call_view(site_pass, view)
        finally:
            request.is_in_view = False
        return True

    site_pass = SitePass(request, work)
    send(site_pass, takes_cached=operation.method == "get")
    response, status = site_pass.reply, site_pass.reply.status_code
    if status == 500:  # With DEBUG, ninja answers with the traceback, which is only for the log.
        raise RuntimeError(f"The API answered 500. {getattr(response, 'text', '')}")
    if 300 <= status < 400 and operation.method != "get" and not operation.declares(status):
        # Such as to a sign-in page, from a decorator. It must not pass for a success.
        raise PermissionDenied(f"The API answered {describe(response)}, which it does not declare.")
    return response
