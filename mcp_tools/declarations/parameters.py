"""A function's parameters, and the type that validates the arguments for them."""

import inspect
import sys
import types
from typing import Annotated, Any, Union, get_args, get_origin

from django.forms import BaseForm
from django.utils.module_loading import import_string
from pydantic import BaseModel, Field
from pydantic.fields import FieldInfo

from mcp_tools.declarations.adapters import Adapter
from mcp_tools.declarations.annotations import (
    bare,
    mentions,
    note_in,
    readable,
    resolve,
    typed_dict,
    unaliased,
)
from mcp_tools.declarations.context import Context


class Parameters:
    """Raises ValueError for one that a model could not fill."""

    def __init__(self, signature: inspect.Signature, source: Any, *, needs_types: bool) -> None:
        self._signature = signature
        self._fields: dict[str, Any] = {}  # The annotations of those that the caller fills.
        self._extras: Any = None  # The annotation of **kwargs.
        self.contexts: list[str] = []
        self.positional: list[str] = []
        for name, parameter in signature.parameters.items():
            annotation = resolved(parameter.annotation, source, f"parameter {name!r}")
            if parameter.kind is parameter.VAR_POSITIONAL:
                raise ValueError(f"a model cannot fill *{name}. Take a list: '{name}: list[str]'.")
            if parameter.kind is parameter.POSITIONAL_ONLY:
                self.positional.append(name)
            if parameter.kind is parameter.VAR_KEYWORD:
                self._extras = annotation
            elif Context in map(bare, (annotation, *get_args(bare(annotation)))):
                self.contexts.append(name)
            elif parameter.annotation is parameter.empty and needs_types:
                raise ValueError(
                    f"parameter {name!r} has no type annotation. Add one, such as "
                    f"'{name}: str', so that the model knows what to send."
                )
            else:
                self._fields[name] = annotation
        self.has_kwargs = self._extras is not None
        # Where a model, form or serializer is the only parameter, its fields are the arguments.
        self.sole_model: str | None = None
        if len(self._fields) == 1 and not self.has_kwargs:
            [(name, annotation)] = self._fields.items()
            if _is_model(annotation):
                self.sole_model = name

    def undescribed(self) -> list[str]:
        """The names of those that neither an annotation nor a default describes."""
        return [name for name in self._fields if not self._has_description(name)]

    def adapter(self, descriptions: dict[str, str]) -> Adapter:
        if self.sole_model:
            return Adapter(_validated(self._fields[self.sole_model]))
        # A TypedDict, unlike a model, takes any name: "schema", "model_config" or "_private".
        fields = {name: self._field(name, descriptions.get(name)) for name in self._fields}
        return Adapter(typed_dict("Arguments", fields, extras=self._extras))

    def _field(self, name: str, description: str | None) -> Any:
        base, metadata = _opened(_validated(self._fields[name]))
        default = self._signature.parameters[name].default
        if default is None:
            base = Union[base, None]  # noqa: UP007
        if default is not inspect.Parameter.empty:
            metadata.append(default if isinstance(default, FieldInfo) else Field(default))
        note = description or note_in(metadata)
        # First in line, so that a Field() with a description of its own wins.
        return Annotated[(base, Field(description=note) if note else Field(), *metadata)]

    def _has_description(self, name: str) -> bool:
        _, metadata = _opened(self._fields[name])
        default = self._signature.parameters[name].default
        fields = [each for each in (*metadata, default) if isinstance(each, FieldInfo)]
        return bool(note_in(metadata)) or any(field.description for field in fields)


def resolved(annotation: Any, source: Any, what: str) -> Any:
    """An annotation of the function `source`. Raises ValueError, which names `what` has it."""
    if annotation is inspect.Signature.empty:
        return Any
    try:
        return readable(resolve(annotation, getattr(source, "__globals__", {})))
    except NameError as error:
        raise ValueError(
            f"the annotation of {what} cannot be resolved: {error}. Define or import that name at "
            "the top level of the module, outside 'if TYPE_CHECKING'."
        ) from None


def _opened(annotation: Any) -> tuple[Any, list[Any]]:
    """The type and its metadata. Pydantic ignores a default or an alias inside a `type` alias."""
    if get_origin(opened := unaliased(annotation)) is not Annotated:
        return annotation, []
    inner, *outer = get_args(opened)
    base, metadata = _opened(inner)
    return base, [*metadata, *outer]


def _is_model(annotation: Any) -> bool:
    base = bare(annotation)
    return _validates_itself(base) or (isinstance(base, type) and issubclass(base, BaseModel))


def _validates_itself(annotation: Any) -> bool:
    return _is_form(annotation) or _is_serializer(annotation)


def _is_form(annotation: Any) -> bool:
    return isinstance(annotation, type) and issubclass(annotation, BaseForm)


def _is_serializer(annotation: Any) -> bool:
    # No class can be a serializer before their module is loaded, and loading it is slow.
    module = sys.modules.get("rest_framework.serializers")
    return bool(
        module and isinstance(annotation, type) and issubclass(annotation, module.BaseSerializer)
    )


def _validated(annotation: Any) -> Any:
    """With each form and serializer in it as a type that pydantic can validate."""
    if not mentions(annotation, _validates_itself):
        return annotation
    annotation = unaliased(annotation)
    if _is_form(annotation):
        from mcp_tools.declarations.django_forms.arguments import form_argument

        return form_argument(annotation)
    if _is_serializer(annotation):
        # By name, as drf/ is a later layer, and needs an extra.
        return import_string("mcp_tools.drf.arguments.serializer_argument")(annotation)
    origin, arguments = get_origin(annotation), tuple(map(_validated, get_args(annotation)))
    return (Union if origin is types.UnionType else origin)[arguments]
