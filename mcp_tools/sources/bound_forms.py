"""The Django forms that a view validates, found with no patch.

A view need not show its form's errors, and may even redirect as if it had saved. But a form has to
read the request's data to be validated, and is then on the stack, in its full_clean().
"""

import sys
from collections.abc import Callable, Collection, Iterator, Mapping
from dataclasses import dataclass, field
from decimal import Decimal
from typing import Any

from django.core.exceptions import NON_FIELD_ERRORS
from django.forms import BaseForm, BaseFormSet
from django.forms.formsets import DELETION_FIELD_NAME
from django.utils.formats import sanitize_separators

from mcp_tools.schemas.forms import text_of
from mcp_tools.sources.querydicts import Reads, WatchedDict


@dataclass
class Posted(Reads):
    """What a view made of a request's POST and FILES."""

    forms: dict[int, Any] = field(default_factory=dict)  # And formsets, each by its id().
    adjust: Callable[[Any], None] | None = None  # Is given each, before it cleans a value.

    def errors(self, names: Collection[str], *, of_absent_fields: bool = False) -> list[str]:
        """Those of the forms that have one of these controls, each after its field's HTML name.

        A page with several forms may bind them all, so that a field which was never on this one is
        missing. Such an error is given only with `of_absent_fields`.
        """
        stems = _with_stems(names)
        found = (_errors_of(each, stems, of_absent_fields) for each in self.forms.values())
        return list(dict.fromkeys(error for errors in found for error in errors))

    def absent(self, names: Collection[str]) -> set[str]:
        """The fields that had no control, by their own names, of forms that have one of these."""
        forms = [each for each in self.forms.values() if isinstance(each, BaseForm)]
        own = {form.add_prefix(name) for form in forms for name in form.fields}
        # A field called body_title is no part of one called body.
        present, found = {*names, *_with_stems({*names} - own)}, set[str]()
        for form in forms:
            fields = form.fields
            missing = {name for name in fields if form.add_prefix(name) not in present}
            if len(missing) < len(fields):
                found |= {name for name in missing if not fields[name].disabled}
        return found

    def misread(self, values: Mapping[str, Any]) -> Iterator[str]:
        """For each number whose point a localized field took to separate thousands."""
        for form in self.forms.values():
            for name, each in getattr(form, "fields", {}).items():
                sent = values.get(where := form.add_prefix(name))
                if not (each.localize and isinstance(sent, float | Decimal)):
                    continue
                if "." in str(sent) and "." not in (read := sanitize_separators(str(sent))):
                    yield f"{where}: The site reads this as {read}. Send text, with a comma."

    def ignored(self, names: Collection[str]) -> list[str]:
        """Those that the view never looked at. One that looks at none may parse the body."""
        if self.everything or not self.keys:
            return []
        return [name for name in names if name not in self.keys]


def watch_post(request: Any) -> Posted:
    """From now on."""
    posted = Posted()
    files = _Data(mutable=True)
    files.update(request.FILES)
    request.POST, request._files = _Data.of(request.POST, posted), _Data.of(files, posted)
    return posted


def _with_stems(names: Collection[str]) -> set[str]:
    """A MultiWidget's controls each add a suffix to their field's name."""
    return {*names, *(name.rpartition("_")[0] for name in names)}


def _errors_of(form: Any, names: set[str], of_absent_fields: bool) -> Iterator[str]:
    if isinstance(form, BaseFormSet):
        if form.add_prefix("TOTAL_FORMS") in names:
            yield from (f"{form.prefix}: {text_of(each)}" for each in form.non_form_errors())
        return
    if getattr(form, "cleaned_data", {}).get(DELETION_FIELD_NAME):
        return  # A formset ignores the errors of a row that it deletes.
    if form.fields and not any(form.add_prefix(name) in names for name in form.fields):
        return
    for name, errors in form.errors.items():
        where = form.prefix if name == NON_FIELD_ERRORS else form.add_prefix(name)
        if name == NON_FIELD_ERRORS or where in names or of_absent_fields:
            yield from (f"{where}: {text_of(each)}" if where else text_of(each) for each in errors)


class _Data(WatchedDict):
    def __getitem__(self, key: str) -> Any:
        self._note_forms()
        return super().__getitem__(key)

    def __contains__(self, key: Any) -> bool:
        self._note_forms()
        return super().__contains__(key)

    def getlist(self, key: str, default: Any = None) -> Any:
        self._note_forms()
        return super().getlist(key, default)

    def _note_forms(self) -> None:
        frame: Any = sys._getframe()
        while isinstance(self.reads, Posted) and (frame := frame.f_back):
            if frame.f_code.co_name == "full_clean":
                form = frame.f_locals.get("self")
                if isinstance(form, BaseForm | BaseFormSet):
                    if self.reads.adjust and id(form) not in self.reads.forms:
                        self.reads.adjust(form)
                    self.reads.forms[id(form)] = form
