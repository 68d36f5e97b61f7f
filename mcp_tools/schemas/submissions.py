"""What a browser would post for a form, had its user typed in a tool's arguments."""

import datetime
import re
from collections.abc import Callable, Collection, Iterator, Mapping
from contextlib import suppress
from decimal import Decimal, InvalidOperation
from functools import partial
from typing import Any

from django import forms
from django.core.exceptions import NON_FIELD_ERRORS, ValidationError
from django.db.models import QuerySet
from django.http import QueryDict
from django.utils import dateparse
from django.utils.datastructures import MultiValueDict

from mcp_tools.protocol import JSON
from mcp_tools.protocol.errors import quoted
from mcp_tools.protocol.numbers import decode, encode
from mcp_tools.schemas.arguments import Tidier
from mcp_tools.schemas.choices import NoSuchName, Related, choice_for, names_of, offer
from mcp_tools.schemas.errors import FORMS, Misfit, refuse
from mcp_tools.schemas.forms import choices_in, field_schema, text_of, widget_of
from mcp_tools.schemas.values import duration, upload


def key_of(field: Any) -> Any:
    """The model field whose values a ModelChoiceField takes."""
    options = field.queryset.model._meta
    return options.get_field(field.to_field_name) if field.to_field_name else options.pk


def label_of(field: Any, row: Any) -> str:
    """A row's name among a field's choices, without the dashes that indent it in a tree."""
    label = text_of(field.label_from_instance(row))
    indent = re.match(r"[\W_]*\s", label)
    return text_of(row) if indent and label[indent.end() :] == text_of(row) else label


def _related(field: Any, findable: QuerySet[Any]) -> Related:
    key = key_of(field)
    return Related(
        key,
        partial(names_of, findable, key, partial(label_of, field)),
        lambda value: field.queryset.filter(**{key.name: value}).exists(),
        aliases=partial(names_of, findable, key, text_of),  # A list's column has no form.
    )


_TEMPORAL: list[tuple[Any, Callable[[str], Any], str]] = [
    (forms.DateTimeField | forms.SplitDateTimeField, dateparse.parse_datetime, "datetime"),
    (forms.DateField, dateparse.parse_date, "date"),
    (forms.TimeField, dateparse.parse_time, "time"),
]


_OPENS_AS_JSON = re.compile(r"""\s*"?(\{|\[\s*([-\d"'\[\]{\\]|true|false|null))""")


def shown_value(field: Any, value: Any) -> Any:
    """What the field would give its widget. Raises Misfit."""
    if isinstance(field, forms.JSONField):
        return _json_text(value)
    if value is None:
        return None
    if isinstance(field, forms.FileField):
        is_multiple = getattr(field.widget, "allow_multiple_selected", False)
        return list(map(upload, as_list(value))) if is_multiple else upload(value)
    if isinstance(field, forms.BooleanField):
        if value not in (True, False):
            raise Misfit("Input should be true or false.")
        return bool(value)
    if isinstance(field, forms.MultipleChoiceField):
        return [_choice(field, each) for each in as_list(value)]
    if isinstance(field, forms.ChoiceField):
        return _choice(field, value)
    if isinstance(field, forms.IntegerField):  # Floats and decimals too.
        return _number(value)
    if isinstance(field, forms.DurationField):
        return field.prepare_value(duration(value))
    for kind, parse, name in _TEMPORAL:
        if isinstance(field, kind):
            return field.prepare_value(_temporal(value, parse, name))
    if isinstance(field, forms.MultiValueField):
        if not isinstance(value, list) or len(value) != len(field.fields):
            raise Misfit(f"Input should be an array of {len(field.fields)} values.")
        return list(map(shown_value, field.fields, value))
    if hasattr(field, "delimiter") and hasattr(field, "base_field"):
        items = [str(shown_value(field.base_field, item)) for item in as_list(value)]
        if any(field.delimiter in item for item in items):
            raise Misfit(f"The form would split an item that has {field.delimiter!r} in it.")
        return field.delimiter.join(items)
    if isinstance(_scalar(value), bool):
        raise Misfit("Input should be text, not true or false.")
    return value if isinstance(value, str) else encode(value)


def _json_text(value: Any) -> str:
    """Text that opens as an object or an array does is taken for one, and so is that in quotes."""
    if not (isinstance(value, str) and _OPENS_AS_JSON.match(value)):
        return encode(value)
    try:
        decode(value.encode())
    except ValueError:
        raise Misfit(
            "This looks like JSON, but is not valid. Send the object or the array itself. To store "
            "it as text, send it encoded as a JSON string."
        ) from None
    return value


def as_list(value: Any) -> list[Any]:
    if not isinstance(value, list):
        raise Misfit("Input should be a valid array")
    return value


def _scalar(value: Any) -> Any:
    if isinstance(value, dict | list):
        raise Misfit("Input should be a single value, not an object or an array.")
    return value


def _choice(field: Any, value: Any) -> Any:
    """A label stands for its value, if just one choice has it."""
    if not isinstance(_scalar(value), str) or field.valid_value(value):
        return value
    try:
        return choice_for(value, choices_in(field))
    except NoSuchName:  # The form refuses it, along with whatever else is wrong.
        return value


def _number(value: Any) -> Decimal:
    with suppress(InvalidOperation):
        if (number := Decimal(str(value))).is_finite() and abs(number.adjusted()) < 1_000:
            return number
    raise Misfit("Input should be a number, with a point for decimals and no other separator.")


def _temporal(value: Any, parse: Callable[[str], Any], name: str) -> Any:
    with suppress(ValueError, OverflowError):
        if (parsed := parse(str(_scalar(value)).strip())) is not None:
            return parsed
    raise Misfit(f"Use {FORMS[name]}.")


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
        self,
        arguments: JSON,
        fields: Mapping[str, Any],
        others: JSON | None = None,
        path: str = "",
        form: Any = None,
    ) -> JSON:
        """`others` has the schemas of the arguments that are not fields.

        A blank that a field cannot hold counts as left out, unless `form` has a stored value there.
        """
        properties = {
            name: field_schema(name, field) if name in arguments else {}
            for name, field in fields.items()
        }
        properties |= others or {}
        sent, arguments = arguments, dict(arguments)
        for name in [name for name in fields if sent.get(name) == ""]:
            if isinstance(fields[name], forms.JSONField):
                del arguments[name]
            elif _may_be_emptied(fields[name]):  # Or the old text would stay.
                arguments[name] = None
        tidier = Tidier({"type": "object", "properties": properties}, partial=True)
        tidied = tidier.tidy(arguments)
        self.problems += [f"{path}{problem}" for problem in tidier.problems]
        for name in sent if is_stored(form) else ():
            if name in fields and name not in tidied and _holds_a_value(form[name]):
                self.problems.append(f"{path}{name}: {_blank_problem(fields[name])}")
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
            value = list(map(_related(field, self._findable(field)).id_for, as_list(value or [])))
        elif isinstance(field, forms.ModelChoiceField):
            related = _related(field, self._findable(field))
            value = None if value in (None, "") else related.id_for(value)
        elif (tags := tags_in(bound, value)) is not None:
            value = _tags_as_text(field, tags)
        else:
            value = shown_value(field, _emptied(bound) if value is None else value)
            if isinstance(value, str) and isinstance(bound.initial, list):
                _check_items(bound, value)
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
                text += " " + offer(str((error.params or {}).get("value", "")), choices_in(field))
            yield f"{where}: {text}" if where else text


def is_stored(form: Any) -> bool:
    return isinstance(form, forms.BaseModelForm) and not form.instance._state.adding


def column_of(form: Any, name: str) -> Any:
    """The model's own field of that name, or None."""
    if not isinstance(form, forms.BaseModelForm):
        return None
    options = form.instance._meta
    return next((f for f in (*options.fields, *options.many_to_many) if f.name == name), None)


def keep_unsent(form: Any, blank: Any, given: Collection[str]) -> None:
    """Undo what a valid form's widgets and fields made of the stored values that were left out."""
    for bound in form if is_stored(form) else ():
        name, column = bound.name, column_of(form, bound.name)
        if name in given or column is None or name not in blank.initial:
            continue
        if isinstance(bound.field, forms.FileField | forms.ModelChoiceField):
            continue
        if form.cleaned_data.get(name) == bound.field.clean(bound.data):  # Or the form set it.
            form.cleaned_data[name] = blank.initial[name]
            if not column.is_relation:
                column.save_form_data(form.instance, blank.initial[name])


def tags_in(bound: Any, value: Any) -> list[str] | None:
    """A list that was sent for a many-to-many which its form edits as text."""
    column = column_of(bound.form, bound.name)
    if not (column and column.many_to_many and isinstance(bound.field, forms.CharField)):
        return None
    if isinstance(value, str) and re.match(r'\s*\[\s*["\]]', value):
        with suppress(ValueError):
            value = decode(value.encode())
    is_list = isinstance(value, list) and all(isinstance(each, str) for each in value)
    return value if is_list else None


def _tags_as_text(field: Any, tags: list[str]) -> str:
    """In a spelling from which the field reads back just these."""
    if not tags:
        return ""
    for text in (",".join(tags), ", ".join(f'"{tag}"' for tag in tags)):
        with suppress(ValidationError):
            read = field.clean(text)
            if isinstance(read, list) and {*map(str, read)} == {tag.strip() for tag in tags}:
                return text
    raise Misfit("The form would not read these as they are. It may split a new one at a quote.")


def _check_items(bound: Any, text: str) -> None:
    """A list that is edited as text, such as tags, may have an item that the text cannot hold."""
    field = bound.field
    if not isinstance(field, forms.CharField) or isinstance(field, forms.JSONField):
        return
    for item in (each for each in bound.initial if str(each) in text):
        with suppress(ValidationError):
            read = field.clean(widget_of(field).format_value(field.prepare_value([item])))
            if isinstance(read, list) and len(read) > 1:
                raise Misfit(
                    f"The form would split {quoted(str(item))}. Send a list of names in place "
                    "of the text, or leave the field out."
                )


def _holds_a_value(bound: Any) -> bool:
    return bool(bound.initial) or (bound.initial == 0 and bound.initial is not False)


def _blank_problem(field: Any) -> str:
    if field.required:
        return "This field is required. Leave it out to keep its value."
    is_tick_box = "null" not in field_schema("", field)["type"]
    advice = "Send false" if is_tick_box else "Send null to empty it"
    return f"A blank is ambiguous here. {advice}, or leave it out to keep its value."


def _emptied(bound: Any) -> Any:
    """What null stands for. A JSON column that cannot hold it has an empty object or array."""
    column = column_of(bound.form, bound.name)
    if isinstance(bound.field, forms.JSONField) and column and not column.null:
        return [] if isinstance(column.get_default(), list) else {}
    return None


def _may_be_emptied(field: Any) -> bool:
    is_text = isinstance(field, forms.CharField | forms.ChoiceField)
    is_many = isinstance(field, forms.ModelMultipleChoiceField | forms.MultipleChoiceField)
    return is_text and not is_many and not field.required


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
