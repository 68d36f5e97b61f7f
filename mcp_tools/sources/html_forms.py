"""The forms of an HTML page, and what a browser would submit for some values typed into one.

A form is plain data, which can be stored. Only what the page lets a person do is allowed: a field
that it does not have, a choice that it does not offer and a locked control are all refused.
"""

from __future__ import annotations

import re
from collections import Counter
from collections.abc import Collection, Iterator
from contextlib import suppress
from dataclasses import dataclass, field, replace
from textwrap import shorten
from typing import TYPE_CHECKING, Any
from urllib.parse import urldefrag, urljoin

from django.forms.formsets import MAX_NUM_FORM_COUNT, TOTAL_FORM_COUNT
from django.http import QueryDict
from django.utils.datastructures import MultiValueDict

from mcp_tools.protocol import JSON
from mcp_tools.protocol.errors import quoted
from mcp_tools.protocol.numbers import decode, encode
from mcp_tools.schemas.choices import NoSuchName, choice_for
from mcp_tools.schemas.errors import Misfit, refuse, unknown_argument
from mcp_tools.schemas.values import upload
from mcp_tools.secrets.masking import unmasked

if TYPE_CHECKING:
    from selectolax.lexbor import LexborHTMLParser as Document
    from selectolax.lexbor import LexborNode as Node

NEW_ROW = "__prefix__"  # Where a formset's empty row has its number.
CONTROLS = "input, select, textarea, button"

_LIMITS = ("min", "max", "maxlength", "pattern", "accept")
_SCRIPTED = re.compile(r"(data-)?hx-(post|put|patch|delete)$|(@|v-on:|x-on:)submit\.prevent")
_DATE, _TIME = r"\d{4}-\d\d-\d\d", r"\d\d?:\d\d(:\d\d(\.\d+)?)?"
# All that a browser sends for these. A site would read 04/03/2026 or 1,234 by its own locale.
_FORMATS = {
    "date": (_DATE, "YYYY-MM-DD"),
    "time": (_TIME, "HH:MM or HH:MM:SS, on the 24-hour clock"),
    "datetime-local": (f"{_DATE}[T ]{_TIME}", "YYYY-MM-DDTHH:MM, in the page's own time zone"),
    "month": (r"\d{4}-\d\d", "YYYY-MM"),
    "number": (r"[-+]?(\d+\.?\d*|\.\d+)([eE][-+]?\d+)?", "a number, with a point for decimals"),
}
_TICKS = {"true": True, "on": True, "yes": True, "1": True}
_TICKS |= {"false": False, "off": False, "no": False, "0": False, "": False, "none": False}


@dataclass
class Field:
    """The controls that share a name."""

    name: str
    type: str  # An input's type, "select" or "textarea".
    label: str = ""
    values: list[str] = field(default_factory=list)  # What it submits if it is left alone.
    choices: dict[str, str] | None = None  # Each label, by its value.
    fixed: list[str] = field(default_factory=list)  # The choices that are disabled.
    is_multiple: bool = False
    is_required: bool = False
    is_read_only: bool = False
    is_disabled: bool = False  # So it is not submitted.
    is_looked_up: bool = False  # A script fetches its choices, so the page has only some.
    help: str = ""
    limits: dict[str, str] = field(default_factory=dict)

    @property
    def is_tick_box(self) -> bool:
        return self.type == "checkbox" and not self.is_multiple

    @property
    def value(self) -> Any:
        """As it would be sent to fill()."""
        if self.is_tick_box:
            return bool(self.values)
        return self.values if self.is_multiple else "".join(self.values[-1:])

    def describe(self) -> JSON:
        """For a model to read. What is empty or usual is left out."""
        choices = {} if self.is_tick_box else self.choices or {}
        unshown = {*self.fixed, *([] if choices.get("", "").strip("- ") else [""])}
        choices = {key: each for key, each in choices.items() if key not in unshown}
        is_plain = self.type == "text" or (self.type in ("select", "radio") and choices)
        described = {
            "name": self.name,
            "label": "" if _is_same(self.label, self.name) else self.label,
            "type": "" if is_plain else self.type,
            "value": "" if self.type in ("password", "file") else self.value,
            "choices": choices,
            "multiple": self.is_multiple,
            "required": self.is_required,
            "read_only": self.is_read_only or self.is_disabled,
            "takes_any_id": self.is_looked_up,
            "help": self.help,
            **self.limits,
        }
        return {key: each for key, each in described.items() if each}

    def texts_for(self, value: Any) -> list[str]:
        """Raises Misfit."""
        if self.is_tick_box and (tick := _TICKS.get(str(value).strip().lower())) is not None:
            return list(self.choices or ()) if tick else []
        items = _items(value) if self.is_multiple or self.is_tick_box else [value]
        if self.choices is not None:
            return self._chosen(items)
        if self.is_multiple and len(items) != len(self.values):
            raise Misfit(f"Input should be an array of {len(self.values)} values.")
        texts = list(map(self._typed, items))
        if self.type in _FORMATS and texts != self.values:
            pattern, advice = _FORMATS[self.type]
            texts = [text.strip() for text in texts]
            if not all(re.fullmatch(pattern, text, re.ASCII) for text in texts if text):
                raise Misfit(f"Use {advice}.")
        if self.type != "textarea" and any("\n" in text or "\r" in text for text in texts):
            raise Misfit("This field holds only one line.")
        return texts

    def _typed(self, value: Any) -> str:
        if isinstance(value, bool):
            raise Misfit("Input should be text, not true or false.")
        if isinstance(value, dict | list) and self.type != "textarea":  # One may hold JSON.
            raise Misfit("Input should be a single value, not an object or an array.")
        return value if isinstance(value, str) else "" if value is None else encode(value)

    def _chosen(self, items: list[Any]) -> list[str]:
        choices = self.choices or {}
        offered = {key: label for key, label in choices.items() if key not in self.fixed}
        chosen = []
        for item in items:
            if isinstance(item, dict | list):
                raise Misfit("Input should be a choice's value or its label.")
            if item is None or item == "":
                if "" not in choices and self.values and not self.is_multiple:
                    raise Misfit("One of the choices must be chosen.")
                chosen += [""] * ("" in offered)
            elif str(item) in offered or str(item) in self.values:
                chosen.append(str(item))
            else:
                try:
                    chosen.append(str(choice_for(item, offered)))
                except NoSuchName as error:
                    if self.is_tick_box:
                        raise Misfit("Input should be true or false.") from None
                    if not self.is_looked_up:
                        advice = str(error) or "The page offers none, unless JavaScript adds them."
                        raise Misfit(f"{quoted(str(item))} is not a choice. {advice}") from None
                    chosen.append(str(item))
        return [each for each in dict.fromkeys(chosen) if each not in self.fixed]


@dataclass
class Button:
    label: str  # No other button of its form has the same.
    action: str
    method: str
    data: dict[str, str] = field(default_factory=dict)  # What pressing it adds.
    is_disabled: bool = False


@dataclass
class Filled:
    """What a browser would send. For a GET, `data` takes the place of the URL's query."""

    method: str
    url: str
    data: QueryDict
    files: MultiValueDict[str, Any]
    button: Button | None
    given: dict[str, Field]  # The fields that were given a value, each with its new `values`.


@dataclass
class HtmlForm:
    action: str
    method: str  # "GET" or "POST"
    id: str = ""
    fields: dict[str, Field] = field(default_factory=dict)
    hidden: dict[str, list[str]] = field(default_factory=dict)
    buttons: list[Button] = field(default_factory=list)
    # Of formsets' empty rows, whose names have NEW_ROW in them. Hidden ones have that type.
    templates: dict[str, Field] = field(default_factory=dict)
    takes_files: bool = False
    needs_script: bool = False  # A script sends it, so its action and method say nothing.
    has_unnamed_controls: bool = False  # Or unseen ones. Only a script lets a person use those.

    def describe(self) -> JSON:
        rows = [
            {"next": self._count(prefix), "fields": shown}
            for prefix, fields in self._formsets().items()
            if (shown := [each.describe() for each in fields if each.type != "hidden"])
        ]
        described = {
            "fields": [each.describe() for each in self.fields.values()],
            "new_rows": rows,
            "buttons": [each.label for each in self.buttons if not each.is_disabled],
            "partly_needs_javascript": self.has_unnamed_controls,
        }
        return {key: each for key, each in described.items() if each}

    def fill(self, values: JSON, button: Button | None = None, path: str = "") -> Filled:
        """Raises InvalidArguments. `path` goes before a field's name in a problem."""
        problems: list[str] = []
        data = QueryDict(mutable=True)
        files: MultiValueDict[str, Any] = MultiValueDict()
        for name, texts in self.hidden.items():
            data.setlist(name, list(texts))
        fields, given = self.fields | self._new_rows(values, data, problems, path), {}
        names = [name for name, each in fields.items() if each.type != "hidden"]
        for name, value in values.items():
            if name not in fields or fields[name].type == "hidden":
                problems.append(path + unknown_argument((name,), names, len(problems)))
                continue
            try:
                given[name] = self._enter(fields[name], value, files)
            except Misfit as misfit:
                problems.append(f"{path}{name}: {misfit}")
        if problems:
            raise refuse(problems)
        for name, each in (fields | given).items():
            if not each.is_disabled and name not in files:
                for text in each.values:
                    data.appendlist(name, text)
        for name, text in button.data.items() if button else ():
            data.appendlist(name, text)
        target = button or self
        return Filled(target.method, target.action, data, files, button, given)

    def button(self, wanted: str | None = None) -> Button | None:
        """By its label, name or value. None will do if all do the same. Raises Misfit."""
        usable = [each for each in self.buttons if not each.is_disabled]
        if self.buttons and not usable:
            raise Misfit("The form's buttons are disabled, until the site or a script allows it.")
        found = usable
        if wanted:
            found = [each for each in usable if each.label == wanted]
            found = found or [each for each in usable if _is_same(each.label, wanted)]
            found = found or [b for b in usable if wanted in (*b.data, *b.data.values())]
        if len({(each.action, each.method, *each.data.items()) for each in found}) == 1:
            return found[0]
        if usable:
            labels = ", ".join(quoted(each.label) for each in (found or usable)[:20])
            raise Misfit(f"Say which button to press: {labels}.")
        if wanted:
            raise Misfit("The form has no buttons. Leave this out.")
        return None

    def _enter(self, control: Field, value: Any, files: MultiValueDict[str, Any]) -> Field:
        if control.type != "file":
            try:
                texts = control.texts_for(unmasked(value, control.value))
            except ValueError as error:
                raise Misfit(str(error)) from None
        elif value is None or value == "":
            texts = control.values
        elif self.takes_files:
            sent = value if control.is_multiple and isinstance(value, list) else [value]
            files.setlist(control.name, list(map(upload, sent)))
            texts = [each.name for each in files.getlist(control.name)]
        else:
            raise Misfit("The form does not send files, unless a script does.")
        if (control.is_read_only or control.is_disabled) and texts != control.values:
            raise Misfit("This field is read-only for you.")
        return replace(control, values=texts)

    def _formsets(self) -> dict[str, list[Field]]:
        found: dict[str, list[Field]] = {}
        for name, each in self.templates.items():
            prefix, _, rest = name.partition(f"-{NEW_ROW}-")
            if NEW_ROW not in rest and f"{prefix}-{TOTAL_FORM_COUNT}" in self.hidden:
                found.setdefault(prefix, []).append(each)
        return found

    def _count(self, prefix: str, name: str = TOTAL_FORM_COUNT, default: int = 0) -> int:
        with suppress(KeyError, ValueError):
            return int(self.hidden[f"{prefix}-{name}"][-1])
        return default

    def _new_rows(
        self, values: JSON, data: QueryDict, problems: list[str], path: str
    ) -> dict[str, Field]:
        """As a script adds them, for the values whose row comes after the page's last."""
        added = {}
        for prefix, template in self._formsets().items():
            first, row = self._count(prefix), re.compile(rf"{re.escape(prefix)}-(\d{{1,9}})-")
            numbers = {int(match[1]) for match in map(row.match, values) if match}
            numbers = {number for number in numbers if number >= first}
            total = first + len(numbers)
            if numbers and max(numbers) >= total:
                problems.append(f"{path}{prefix}: Number the new rows from {first}, with no gap.")
            elif numbers and total > (most := self._count(prefix, MAX_NUM_FORM_COUNT, total)):
                problems.append(f"{path}{prefix}: At most {most} rows are allowed.")
            for number in sorted(numbers):
                for each in template:
                    name = each.name.replace(NEW_ROW, str(number))
                    added[name] = replace(each, name=name)
            data[f"{prefix}-{TOTAL_FORM_COUNT}"] = str(total)
        return added


def _items(value: Any) -> list[Any]:
    if isinstance(value, str) and value.lstrip().startswith("["):  # Some clients send JSON text.
        with suppress(ValueError):
            value = decode(value.encode())
    return value if isinstance(value, list) else [] if value is None else [value]


def _is_same(one: str, other: str) -> bool:
    return one.replace("_", " ").casefold().split() == other.replace("_", " ").casefold().split()


# Reading a page


def parse(html: str) -> Document:
    """The parser is imported here, so that only a site which reads pages pays for it."""
    from selectolax.lexbor import LexborDocumentOptions, LexborHTMLParser

    # With events, each <option> makes the parser look through all the earlier ones.
    return LexborHTMLParser(html, options=LexborDocumentOptions.WO_EVENTS)


def read_forms(
    html: str, url: str, document: Document | None = None, unseen: Collection[int] = ()
) -> list[HtmlForm]:
    """One for each <form>, in order. `url` is the page's own, quoted and with its query.

    `unseen` has the mem_id of each form and control that is not on show.
    """
    document = document or parse(html)
    if not (nodes := document.css("form")):
        return []
    return _Reader(document, url, "\r\n" if "\r\n" in html else "\n", unseen).forms(nodes)


def base_of(document: Document, url: str) -> str:
    """What the page's links are relative to."""
    base = document.css_first("base[href]")
    return resolve(url, base.attrs.sget("href")) if base else url


def resolve(base: str, link: str) -> str:
    try:
        return urljoin(base, link.strip())
    except ValueError:
        return "about:invalid"


def words_in(node: Node) -> str:
    """Its text on one line, or else what its icon is called."""
    if node.css_first("select, textarea, script, style"):
        node = node.clone()
        node.strip_tags(["select", "textarea", "script", "style"])
    if text := " ".join(node.text().split()):
        return text
    for each in node.css("[aria-label], [title], [alt]"):
        attributes = each.attributes
        if name := attributes.get("aria-label") or attributes.get("title") or attributes.get("alt"):
            return " ".join(name.split())
    return ""


class _Reader:
    """Each question about the page is one query, so that the time is linear in its size."""

    def __init__(
        self, document: Document, url: str, newline: str, unseen: Collection[int] = ()
    ) -> None:
        self.document, self.url, self.base = document, url, base_of(document, url)
        # The parser makes every line end alike, and a text that is left alone must not change.
        self.newline, self.unseen = newline, unseen
        self.ids: dict[str | None, Node] = {}
        self.labels: dict[int, Node] = {}
        self.legends: dict[int, Node] = {}
        self.disabled: set[int] = set()
        self.rows: dict[int, str] = {}
        self._index(document)

    def _index(self, root: Document | Node) -> None:
        self.ids = {node.id: node for node in reversed(root.css("[id]"))}
        for label in reversed(root.css("label")):
            name = label.attrs.sget("for")
            if control := self.ids.get(name) if name else label.css_first(CONTROLS):
                self.labels[control.mem_id] = label
        for legend in root.css("fieldset > legend"):
            controls = legend.parent.css("input") if legend.parent else []
            if len({each.attrs.sget("name") for each in controls}) == 1:
                self.legends[controls[0].mem_id] = legend
        self.disabled |= {node.mem_id for node in root.css(f"fieldset[disabled] :is({CONTROLS})")}

    def forms(self, nodes: list[Node]) -> list[HtmlForm]:
        forms = {node.mem_id: self._form(node) for node in nodes}
        owners: dict[int, HtmlForm] = {}
        for node in nodes:
            for control in _controls_of(node):
                owners[control.mem_id] = forms[node.mem_id]
        for control in self.document.css(CONTROLS):
            attributes, form = control.attributes, owners.get(control.mem_id)
            if "form" in attributes:
                named = self.ids.get(attributes["form"])
                form = forms.get(named.mem_id) if named else None
            if form:
                self._add(form, control, attributes)
        self._add_templates(list(forms.values()))
        for form in forms.values():
            _tell_apart(form.buttons)
        return list(forms.values())

    def _form(self, node: Node) -> HtmlForm:
        attributes = node.attributes
        method = (attributes.get("method") or "").upper()
        action = self._action(attributes.get("action"))
        is_scripted = method != "POST" and any(map(_SCRIPTED.match, attributes))
        is_scripted |= node.mem_id in self.unseen
        return HtmlForm(
            action,
            "POST" if method == "POST" else "GET",
            node.id or "",
            takes_files=(attributes.get("enctype") or "").lower() == "multipart/form-data",
            needs_script=is_scripted or method == "DIALOG" or action.startswith("javascript:"),
        )

    def _action(self, action: str | None) -> str:
        return urldefrag(resolve(self.base, action) if action else self.url).url

    def _add_templates(self, forms: list[HtmlForm]) -> None:
        """A formset's empty row may be kept anywhere, as markup for a script to copy."""
        counted = {name: form for form in forms for name in form.hidden if TOTAL_FORM_COUNT in name}
        for node in self.document.css("template, script[type*=html], script[type*=template]"):
            markup = (node.text() if node.tag == "script" else node.html) if counted else ""
            if markup and NEW_ROW in markup:
                row = parse(re.sub(r"</?template\b", "<div", markup))
                reader = _Reader(row, self.url, self.newline)
                for control in row.css("[name]"):
                    prefix, is_new, _ = control.attrs.sget("name").partition(f"-{NEW_ROW}-")
                    if is_new and (form := counted.get(f"{prefix}-{TOTAL_FORM_COUNT}")):
                        reader._add(form, control, control.attributes)

    def _add(self, form: HtmlForm, node: Node, attributes: dict[str, Any]) -> None:
        default = "submit" if node.tag == "button" else "text"
        kind = (attributes.get("type") or default).lower()
        kind = node.tag if node.tag in ("select", "textarea") else kind
        name, value = attributes.get("name") or "", attributes.get("value") or ""
        is_disabled = "disabled" in attributes or node.mem_id in self.disabled
        if node.mem_id in self.unseen and kind != "hidden":
            if name and not is_disabled and kind not in ("submit", "image", "button", "reset"):
                self._add_unseen(form, self._field(node, attributes, name, kind))
        elif kind in ("submit", "image"):
            data = {f"{name}.x": "0", f"{name}.y": "0"} if kind == "image" else {name: value}
            label = words_in(node) if node.tag == "button" else value or words_in(node)
            action, method = attributes.get("formaction"), attributes.get("formmethod")
            button = Button(
                label or name or "Submit",
                self._action(action) if action else form.action,
                form.method if not method else "POST" if method.upper() == "POST" else "GET",
                data if name else {},
                is_disabled,
            )
            form.buttons.append(button)
        elif kind in ("button", "reset") or (kind == "hidden" and (is_disabled or not name)):
            return
        elif not name:
            form.has_unnamed_controls = True
        elif kind == "hidden" and NEW_ROW not in name:
            form.hidden.setdefault(name, []).append(value)
        else:
            control = self._field(node, attributes, name, kind)
            control.is_disabled = is_disabled
            fields = form.templates if NEW_ROW in name else form.fields
            if name in fields:
                _join(fields[name], control)
            else:
                fields[name] = control

    def _add_unseen(self, form: HtmlForm, control: Field) -> None:
        """A browser submits it as the page has it, and only a script could bring it on show."""
        form.has_unnamed_controls = True
        if control.values and control.type != "file":
            form.hidden.setdefault(control.name, []).extend(control.values)

    def _field(self, node: Node, attributes: dict[str, Any], name: str, kind: str) -> Field:
        label = self._label(node, attributes)
        notes = (self.ids.get(each) for each in (attributes.get("aria-describedby") or "").split())
        control = Field(
            name,
            kind,
            label,
            is_multiple="multiple" in attributes and kind in ("select", "file"),
            is_required="required" in attributes,
            is_read_only="readonly" in attributes,
            help=" ".join(words_in(each) for each in notes if each),
            limits={key: attributes[key] for key in _LIMITS if attributes.get(key)},
        )
        if kind == "select":
            _read_options(control, node)
            keys = (key for key in attributes if key.startswith("data-"))
            control.is_looked_up = any("url" in key or "ajax" in key for key in keys)
        elif kind in ("checkbox", "radio"):
            value = attributes.get("value", "on") or ""
            control.label = label or self._words_of_row(node)
            control.choices = {value: control.label or value}
            control.values = [value] * ("checked" in attributes)
            if legend := self.legends.get(node.mem_id):
                control.label = words_in(legend).rstrip(" :*")
            elif kind == "radio":
                control.label = ""
        elif kind == "textarea":
            control.values = [node.text().replace("\n", self.newline)]
        else:
            control.values = ["" if kind == "file" else attributes.get("value") or ""]
        return control

    def _words_of_row(self, control: Node) -> str:
        """A box that picks a table's row has no label of its own."""
        node: Node | None = control
        for _ in range(4):
            if (node := node.parent if node else None) and node.tag == "tr":
                if node.mem_id not in self.rows:
                    text = " ".join(words_in(cell) for cell in node.iter())
                    # Between words, so that a secret is never split.
                    self.rows[node.mem_id] = shorten(text, 80, break_on_hyphens=False)
                return self.rows[node.mem_id]
        return ""

    def _label(self, node: Node, attributes: dict[str, Any]) -> str:
        named_by = attributes.get("aria-labelledby")
        label = self.labels.get(node.mem_id) or (named_by and self.ids.get(named_by))
        texts = (attributes.get(each) for each in ("aria-label", "title", "placeholder"))
        text = (label and words_in(label)) or next(filter(None, texts), "")
        return " ".join(text.split()).rstrip(" :*")


def _controls_of(form: Node) -> Iterator[Node]:
    """A form between a table's rows is parsed as empty, yet owns the controls that follow it."""
    yield from form.css(CONTROLS)
    if form.parent and form.parent.tag in ("table", "tbody", "tr"):
        node = form.next
        while node and node.tag != "form":
            yield from node.css(CONTROLS) if node.is_element_node else ()
            node = node.next


def _read_options(control: Field, node: Node) -> None:
    control.choices, selected = {}, []
    for option in node.css("option"):
        attributes, text = option.attributes, " ".join(option.text().split())
        value = attributes.get("value", text) or ""
        control.choices.setdefault(value, attributes.get("label") or text)
        if "selected" in attributes:
            selected.append(value)
        if "disabled" in attributes:
            control.fixed.append(value)
    for option in node.css("optgroup[disabled] option"):
        control.fixed.append(option.attributes.get("value", option.text().strip()) or "")
    fixed = set(control.fixed)
    if not control.is_multiple:
        selected = selected[-1:] or [each for each in control.choices if each not in fixed][:1]
    control.values = [each for each in selected if each not in fixed]


def _join(group: Field, control: Field) -> None:
    """Add a control to the earlier ones of the same name."""
    if group.choices is not None and control.choices is not None:
        if group.is_disabled and not control.is_disabled:
            group.is_disabled, group.fixed, group.values = False, list(group.choices), []
        if group.is_tick_box and group.label in group.choices.values():
            group.label = ""
        group.choices |= control.choices
        if control.is_disabled and not group.is_disabled:
            group.fixed += control.choices
            return
    elif control.is_disabled:
        return
    elif group.is_disabled:
        vars(group).update(vars(control))
        return
    if group.type == "radio":
        group.values = control.values or group.values
    else:
        group.is_multiple = True
        group.values += control.values


def _tell_apart(buttons: list[Button]) -> None:
    """Such as a Delete button on each row. Those that do the same are listed once."""
    buttons[:] = {repr(each): each for each in buttons}.values()
    counts = Counter(each.label for each in buttons)
    for each in buttons:
        if counts[each.label] > 1:
            detail = " ".join(f"{name}={value}" for name, value in each.data.items())
            each.label += f" ({detail or each.action})"
