"""A Django form as the annotation of a hand-written tool's argument."""

import inspect
from typing import Annotated, Any

from django.forms import BaseModelForm
from pydantic import AfterValidator, ValidationInfo, WithJsonSchema

from mcp_tools.declarations.context import Context
from mcp_tools.declarations.django_forms.schemas import form_schema, with_model_limits
from mcp_tools.declarations.django_forms.submissions import Submission, errors_of
from mcp_tools.declarations.problems import refuse


def form_argument(form_class: Any) -> Any:
    """A type that pydantic describes and validates by way of the form."""
    fields = _enabled(form_class.base_fields)
    if issubclass(form_class, BaseModelForm):
        fields = with_model_limits(fields, form_class._meta.model)
    schema = form_schema(fields, is_new=True)
    if not form_class.__init__.__module__.startswith("django.forms."):
        schema["additionalProperties"] = True  # It may add fields. validate() refuses the rest.
    wanted = inspect.signature(form_class).parameters.keys() & {"request", "user"}

    def validate(arguments: Any, info: ValidationInfo) -> Any:
        assert isinstance(info.context, Context)
        if not isinstance(arguments, dict):
            raise ValueError("Input should be an object")
        keywords = {name: getattr(info.context, name) for name in wanted}
        blank, submission = form_class(**keywords), Submission()
        path = f"{info.field_name}." if info.field_name else ""
        arguments = submission.tidy(arguments, _enabled(blank.fields), path=path)
        submission.fill(blank, arguments, path)
        submission.check()
        form = form_class(data=submission.data, files=submission.files, **keywords)
        if not form.is_valid():
            raise refuse(list(errors_of(form, arguments, path)))
        return form

    return Annotated[Any, AfterValidator(validate), WithJsonSchema(schema)]


def _enabled(fields: dict[str, Any]) -> dict[str, Any]:
    return {name: field for name, field in fields.items() if not field.disabled}
