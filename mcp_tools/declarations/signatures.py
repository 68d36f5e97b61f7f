"""A Python callable, read as a contract: its description, its input and its result."""

import inspect
from collections.abc import Callable, Collection, Iterable, Mapping
from typing import Any, NamedTuple

from django.forms import BaseForm
from pydantic import BaseModel, ValidationError

from mcp_tools.declarations import callables
from mcp_tools.declarations.adapters import Adapter
from mcp_tools.declarations.arguments import Tidier
from mcp_tools.declarations.context import Context
from mcp_tools.declarations.docstrings import split_docstring
from mcp_tools.declarations.parameters import Parameters, resolved
from mcp_tools.declarations.plain import plain_parameters
from mcp_tools.declarations.problems import problems_of, refuse
from mcp_tools.declarations.returns import Returns, with_files
from mcp_tools.declarations.scalars import BLANKS
from mcp_tools.declarations.schemas import published_input, raw_validator
from mcp_tools.protocol import JSON
from mcp_tools.protocol.schemas import branches, described


class Target(NamedTuple):
    """Rows that a call is aimed at."""

    model: Any
    keys: Collection[Any]
    fields: Collection[str] | None = None  # The ones that it sets. None if it may touch any.


class Bound(NamedTuple):
    """A handler with its arguments validated, and ready to run."""

    run: Callable[[], Any]
    arguments: Mapping[str, Any]  # As the handler gets them, for call middleware to read.
    targets: Callable[[], Iterable[Target]] = tuple  # Asked only of a call that awaits approval.


class Signature:
    """The contract that a function's signature and docstring state."""

    hides_arguments = False

    def __init__(self, func: Callable[..., Any], source: Any, raw_schema: JSON | None) -> None:
        """`raw_schema` is an input schema that was written by hand."""
        if callables.yields(func):
            raise ValueError("a handler cannot yield. Return a value, and use ctx.progress().")
        self._func, self._raw_schema = func, raw_schema
        signature = callables.signature_of(func)
        self.docstring = inspect.cleandoc(callables.docstring_of(func) or "")
        self.returns = Returns(resolved(signature.return_annotation, source, "the return value"))
        self.output_schema = self.returns.schema
        self.tool_result = self.returns.tool_result

        parameters = Parameters(signature, source, needs_types=raw_schema is None)
        self._parameters = parameters
        self._is_open = bool(parameters.sole_model) or parameters.has_kwargs
        self._reserved: set[str] = set()  # What **kwargs would otherwise let a caller overrule.
        if parameters.has_kwargs:
            self._reserved = {*callables.frozen_names(func), *parameters.contexts}
        self._adapter, self._schema, self.description = _described(parameters, self.docstring)
        self._plain = plain_parameters(self._schema)

        self.accepted_schema = raw_schema or self._schema  # With aliases, which are not published.
        self.is_recursive = "$defs" in (self.output_schema or {})
        if raw_schema is None:
            self.input_schema = published_input(self._schema)
            self.is_recursive |= "$defs" in self.input_schema
        else:
            self._check_raw = raw_validator(raw_schema)
            self.input_schema = published_input(raw_schema, is_python=False)
            self.description = self.docstring  # A raw schema takes no text from it.
        self._check_input_schema()

    def bind(self, arguments: JSON, context: Context) -> Bound:
        """Raises InvalidArguments."""
        values, parameters = self._validate(arguments, context), self._parameters
        keywords = {parameters.sole_model: values} if parameters.sole_model else dict(values)
        for name in parameters.contexts:
            keywords[name] = context
        positional = [keywords.pop(name) for name in parameters.positional]

        def run() -> Any:
            return with_files(self._func(*positional, **keywords), context.request)

        if isinstance(values, BaseForm):
            return Bound(run, dict(values.cleaned_data))
        # A sole serializer holds its fields in validated_data. A sole model yields its own.
        return Bound(run, dict(getattr(values, "validated_data", values)))

    def _check_input_schema(self) -> None:
        if self.input_schema.get("type") != "object":
            raise ValueError('the input schema must have "type": "object".')
        lost = self.input_schema.get("properties", {}).keys() - self._schema.get("properties", {})
        if lost and not self._is_open:
            raise ValueError(f"input_schema has {min(lost)!r}. Add that parameter, or **kwargs.")

    def _validate(self, arguments: JSON, context: Context) -> Any:
        problems = [
            f"{name!r}: Unknown argument." for name in sorted(self._reserved & arguments.keys())
        ]
        if self._raw_schema is not None:
            tidier = Tidier(self._raw_schema, strict=not self._is_open)
            arguments = tidier.tidy(arguments)
            problems += tidier.problems
        tidied, size = arguments, len(arguments)
        if not self._is_tidy(arguments):
            tidier = Tidier(self._schema, strict=self._raw_schema is None)
            tidied, size = tidier.tidy(arguments), tidier.size
            problems += tidier.problems
        try:
            values = self._adapter.validate_arguments(tidied, size, context)
        except ValidationError as error:
            raise refuse(problems + problems_of(error)) from None
        if self._raw_schema is not None:
            problems += self._check_raw(self._as_validated(arguments, values))
        if problems:
            raise refuse(problems)
        return values

    def _is_tidy(self, arguments: JSON) -> bool:
        return all(
            type(value) is self._plain.get(name) and value not in BLANKS
            for name, value in arguments.items()
        )

    def _as_validated(self, arguments: JSON, values: Any) -> JSON:
        """With the numbers that the signature made of text, where the raw schema names no type."""
        values = vars(values) if isinstance(values, BaseModel) else values
        return arguments | {
            name: values[name]
            for name, schema in self.input_schema.get("properties", {}).items()
            if isinstance(arguments.get(name), str)
            and isinstance(values.get(name), int | float)
            and not any("type" in option for option in branches(schema, self.input_schema))
        }


def _described(parameters: Parameters, docstring: str) -> tuple[Adapter, JSON, str]:
    """The adapter, its schema with what the docstring says of each argument, and the other text."""
    if not parameters.sole_model:
        description, found = split_docstring(docstring, parameters.undescribed())
        adapter = parameters.adapter(found)
        return adapter, adapter.schema(), description
    adapter = parameters.adapter({})
    schema = adapter.schema()
    fields = schema.get("properties", {})
    names = [name for name, field in fields.items() if not field.get("description")]
    description, found = split_docstring(docstring, names)
    fields.update({name: described(fields[name], text) for name, text in found.items()})
    return adapter, schema, description
