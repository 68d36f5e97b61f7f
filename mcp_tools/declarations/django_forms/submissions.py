"""What a browser would post for a form, had its user typed in a tool's arguments."""

import datetime
from collections.abc import Callable, Collection, Iterator, Mapping
from contextlib import suppress
from typing import Any

from django import forms
from django.core.exceptions import NON_FIELD_ERRORS, ValidationError
from django.db.models import QuerySet
from django.http import QueryDict
from django.utils.datastructures import MultiValueDict

from mcp_tools.declarations.arguments import Tidier
from mcp_tools.declarations.django_forms import relations
from mcp_tools.declarations.django_forms.markup import text_of
from mcp_tools.declarations.django_forms.schemas import choices_in, field_schema, widget_of
from mcp_tools.declarations.django_forms.values import as_list, shown_value
from mcp_tools.declarations.problems import refuse
from mcp_tools.declarations.scalars import Misfit
from mcp_tools.protocol import JSON


class Submission:
    """The data of one or more forms. Problems are collected, and raised by check()."""

    def __init__(
        self, findable: Callable[[Any], QuerySet[Any]] | None = None, data: QueryDict | None = None
    ) -> None:
        """`findable` gives the rows of a relation's field that may be found by name."""
        self.data = QueryDict(mutable=True) if data is None else data
        self.files: MultiValueDict[str, Any] = MultiValueDict()
        self.problems: list[str] = []
        self._findable = findable or (lambda field: field.queryset)

    def check(self) -> None:
        if self.problems:
            raise refuse(self.problems)

    def tidy(
        self, arguments: JSON, fields: Mapping[str, Any], others: JSON | None = None, path: str = ""
    ) -> JSON:
        """`others` has the schemas of the arguments that are not fields."""
        properties = {name: field_schema(name, field) for name, field in fields.items()}
        properties |= others or {}
        arguments = {
            # Otherwise it would count as left out, and the old text would stay.
            name: None if value == "" and _is_optional_text(fields.get(name)) else value
            for name, value in arguments.items()
        }
        tidier = Tidier({"type": "object", "properties": properties}, partial=True)
        tidied = tidier.tidy(arguments)
        self.problems += [f"{path}{problem}" for problem in tidier.problems]
        return {name: value for name, value in tidied.items() if name in properties}

    def fill(self, form: Any, arguments: JSON, path: str = "") -> None:
        """Each field gets its argument, or else what the unbound form shows."""
        for bound in form:
            field, name = bound.field, bound.html_name
            if field.show_hidden_initial:
                self._put(bound.html_initial_name, field, field.hidden_widget(), bound.value())
            if bound.name in arguments:
                try:
                    self._enter(bound, arguments[bound.name])
                except Misfit as misfit:
                    self.problems.append(f"{path}{bound.name}: {misfit}")
            elif not isinstance(field, forms.FileField):
                self._put(name, field, widget_of(field), bound.value())

    def show(self, bound: Any, initial: Any) -> None:
        """Post what the field would show for this initial value."""
        field = bound.field
        self._put(bound.html_name, field, widget_of(field), field.prepare_value(initial))

    def value_for(self, bound: Any) -> Any:
        """As the field would be given it."""
        return bound.field.widget.value_from_datadict(self.data, self.files, bound.html_name)

    def _enter(self, bound: Any, value: Any) -> None:
        field, name, widget = bound.field, bound.html_name, widget_of(bound.field)
        if isinstance(field, forms.ModelMultipleChoiceField):
            rows = self._findable(field)
            value = [relations.id_for(field, each, rows) for each in as_list(value or [])]
        elif isinstance(field, forms.ModelChoiceField) and value is not None:
            value = relations.id_for(field, value, self._findable(field))
        else:
            value = shown_value(field, value)
        if not isinstance(field, forms.FileField):
            self._put(name, field, widget, value, must_be_exact=True)
        elif value:
            self.files.setlist(name, value if isinstance(value, list) else [value])
        elif isinstance(widget, forms.ClearableFileInput) and not field.required:
            self.data[widget.clear_checkbox_name(name)] = "on"
        elif bound.initial:
            raise Misfit("The form cannot remove this file, only replace it.")

    def _put(
        self, name: str, field: Any, widget: Any, value: Any, *, must_be_exact: bool = False
    ) -> None:
        self.data.pop(name, None)
        if isinstance(widget, forms.MultiWidget):
            values: Any = value if isinstance(value, list | tuple) else widget.decompress(value)
            suffixes = widget.widgets_names  # type: ignore[attr-defined]
            parts = getattr(field, "fields", None) or [None] * len(widget.widgets)
            for suffix, *part in zip(suffixes, parts, widget.widgets, values, strict=False):
                self._put(name + suffix, *part, must_be_exact=must_be_exact)
        elif isinstance(widget, forms.CheckboxInput):
            if widget.check_test(value):
                self.data[name] = "on"
        elif isinstance(widget, forms.SelectDateWidget):
            for unit, number in widget.format_value(value).items():
                self.data[getattr(widget, f"{unit}_field") % name] = str(number or "")
        elif isinstance(value, datetime.date | datetime.time) and hasattr(field, "input_formats"):
            text = _exact_text(field, widget, value)
            if text is None and must_be_exact:
                raise Misfit(
                    f"The form is less precise, and would take {widget.format_value(value)}."
                )
            self.data[name] = text or widget.format_value(value)
        else:
            shown = widget.format_value(value)
            texts = shown if isinstance(shown, list) else ["" if shown is None else shown]
            if texts:
                self.data.setlist(name, [str(each) for each in texts])


def errors_of(form: Any, given: Collection[str] = (), path: str = "") -> Iterator[str]:
    """A bound form's errors, each with its argument. `given` names the arguments that were sent."""
    for name, errors in form.errors.as_data().items():
        field = form.fields.get(name)
        where = path.rstrip(".") if name == NON_FIELD_ERRORS else f"{path}{name}"
        for error in errors:
            text = " ".join(map(text_of, error.messages))
            if error.code == "invalid_choice" and name not in given:
                text += " That is its present value, so send one that you may choose."
            elif error.code == "ambiguous_timezone":
                text += " The form takes no time in the hour when the clocks change."
            elif error.code == "invalid_choice" and isinstance(field, forms.ModelChoiceField):
                text += " Send part of a name to see the ids."
            elif error.code == "invalid_choice" and isinstance(field, forms.ChoiceField):
                text += f" Choose from: {relations.listed(choices_in(field))}."
            yield f"{where}: {text}" if where else text


def _is_optional_text(field: Any) -> bool:
    is_text = isinstance(field, forms.CharField | forms.ChoiceField)
    is_other = isinstance(
        field, forms.JSONField | forms.ModelChoiceField | forms.MultipleChoiceField
    )
    return is_text and not is_other and not field.required


def _exact_text(field: Any, widget: Any, value: Any) -> str | None:
    """A date or time in a format from which the field reads it back whole."""
    shown = str(widget.format_value(value))
    try:
        wanted = field.to_python(value)
    except ValidationError:  # The clocks change then, as the form will say.
        return shown
    for text in (shown, value.isoformat(), *map(value.strftime, field.input_formats)):
        with suppress(ValidationError):
            if field.to_python(text) == wanted:
                return text
    return None
