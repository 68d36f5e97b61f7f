"""Saving through the admin's forms, so that whatever was not sent stays as it is.

A form posts every field of every row, and save() writes every column. Either would undo an edit
made since the page was read. So the form is given the row's present values for what was not sent,
and just before its UPDATE the row takes in any later edit. Only that UPDATE's own lock is taken,
and at the same point, so locks come in the same order as for a browser.
"""

import copy
import sys
import threading
from collections.abc import Callable, Iterable, Iterator, Set
from contextlib import ExitStack, contextmanager, suppress
from functools import partial, update_wrapper
from typing import Any

from django import forms
from django.contrib.admin.models import LogEntry
from django.core.exceptions import ValidationError
from django.db import connections
from django.db.models import ManyToManyField, Model, QuerySet, signals
from django.db.models.fields.files import FieldFile
from django.dispatch import Signal

from mcp_tools.database import watcher
from mcp_tools.database.transactions import rows_to_lock
from mcp_tools.declarations.handlers import Target
from mcp_tools.exceptions import ToolError
from mcp_tools.modeladmin.pages import adjusting, hook_into
from mcp_tools.schemas.forms import is_masked
from mcp_tools.schemas.submissions import Submission


class Edit:
    """What a call does with the form of one row that exists. It may send nothing for it."""

    def __init__(
        self, form: Any, sent: set[str], submission: Submission, repeated: Set[str]
    ) -> None:
        """The fields in `repeated` were sent as they are, and are treated as if they were not."""
        self.model, self.key, self.sent = type(form.instance), form.instance.pk, sent
        self.named = sent | (repeated & form.fields.keys())
        self.deletes = False
        self.carried: dict[str, list[Any]] = {}  # Members to keep, which the form cannot post.
        self._seen = _values_of(form.instance)
        self._posted = {b.name: submission.value_for(b) for b in form if b.name not in sent}
        self._stored: dict[str, Any] = {}
        self._cleaned: dict[str, Any] = {}  # What the form made of each field that was not sent.
        self._empty_boxes: set[str] = set()

    @property
    def target(self) -> Target:
        fields = {field.name for field in self.model._meta.get_fields()}
        is_known = self.named <= fields and not self.deletes  # A form's own field may set any.
        return Target(self.model, [self.key], self.named if is_known else None, self.deletes)

    def prepare(self, form: Any) -> None:
        """Before a posted form is cleaned. Its instance was loaded after the page was read."""
        row = form.instance
        vars(form).pop("changed_data", None)
        if row._state.adding:
            self._pass_over(form)
        elif row.pk == self.key:
            self._stored, self._cleaned = _values_of(row), {}
            unoffered = {bound.name: split_members(bound)[1] for bound in form} | self.carried
            for bound in form:
                # The site's own code may have put another value there.
                if bound.name in self._posted and bound.data == self._posted[bound.name]:
                    self._leave(bound)
            # A form has no public hook between its cleaning and the saving of its relations.
            save = partial(type(form)._save_m2m, form)
            form._save_m2m = partial(self._save_links, form, save, unoffered)

    def restore(self, row: Any, *, is_saving: bool = False) -> None:
        """Undo what cleaning did, such as stripping text, unless the site has set another value.

        The site's code expects a password's box to be empty, so that is left until the last.
        """
        names = {name for name in self._cleaned if (name in self._empty_boxes) == is_saving}
        for name in names & self._stored.keys():  # A relation is stored under another name.
            if _is_made_from(row, name, self._cleaned[name]):
                setattr(row, name, self._stored[name])

    def deleted_meanwhile(self) -> ToolError:
        name = self.model._meta.verbose_name
        return ToolError(f"The {name} {self.key} has just been deleted, so nothing was changed.")

    def _pass_over(self, form: Any) -> None:
        """The row has gone, so its form counts as a blank one."""
        if self.sent and not self.deletes:
            raise self.deleted_meanwhile()
        form.empty_permitted, form.changed_data, form.has_changed = True, [], lambda: False
        form.fields[self.model._meta.pk.name].clean = lambda value: None

    def _leave(self, bound: Any) -> None:
        form, field, name = bound.form, bound.field, bound.name
        field.has_changed = lambda initial, data: False
        if isinstance(field, forms.FileField):
            return
        if name == self.model._meta.pk.name and isinstance(field, forms.ModelChoiceField):
            if isinstance(form.instance, field.queryset.model):  # type: ignore[union-attr]
                field.to_python = lambda value: form.instance  # type: ignore[method-assign]
            return
        column = next((each for each in self.model._meta.fields if each.name == name), None)
        if is_masked(field) and bound.data == "":
            self._empty_boxes.add(name)
        elif isinstance(field, forms.ModelMultipleChoiceField) and bound.initial is not None:
            Submission(data=form.data).show(bound, split_members(bound)[0])
        elif column and self._stored.get(column.attname) != self._seen.get(column.attname):
            Submission(data=form.data).show(bound, bound.initial)
        field.clean = partial(self._clean, name, field.clean)

    def _clean(self, name: str, clean: Callable[[Any], Any], posted: Any) -> Any:
        value = clean(posted)
        self._cleaned[name] = _copy_of(value)
        return value

    def _save_links(self, form: Any, save: Callable[[], None], unoffered: dict[str, Any]) -> None:
        """A many-to-many that was not sent is not set. One that was keeps what is not offered."""
        cleaned, form.cleaned_data = form.cleaned_data, dict(form.cleaned_data)
        for name in cleaned.keys() & {field.name for field in self.model._meta.many_to_many}:
            if name in self._cleaned and cleaned[name] == self._cleaned[name]:
                del form.cleaned_data[name]
            elif unoffered.get(name):
                form.cleaned_data[name] = [*cleaned[name], *unoffered[name]]
        try:
            save()
        finally:
            form.cleaned_data = cleaned


def _is_made_from(row: Any, name: str, cleaned: Any) -> bool:
    """A model's field converts what the form's field gives it."""
    value = getattr(row, name)
    with suppress(ValidationError):
        return bool(value == cleaned or value == row._meta.get_field(name).to_python(cleaned))
    return False


def split_members(bound: Any) -> tuple[Any, list[Model]]:
    """The members of a many-to-many that are among its form's choices, and those that are not."""
    field = bound.field
    if not isinstance(field, forms.ModelMultipleChoiceField):
        return None, []
    columns = {column.name: column for column in bound.form.instance._meta.many_to_many}
    members = bound.initial
    if not isinstance(columns.get(bound.name), ManyToManyField) or field.queryset is None:
        return members, []
    if not members or not all(isinstance(each, Model) for each in members):
        return members, []
    keys = [each.pk for each in members]
    offered = set(field.queryset.filter(pk__in=keys).values_list("pk", flat=True))
    return [m for m in members if m.pk in offered], [m for m in members if m.pk not in offered]


class Saving:
    """One post of an add or change page. `edits` are by the prefix of their form."""

    def __init__(self, model: Any, admin: Any, edits: dict[str | None, Edit]) -> None:
        self._admin, self._edits = admin, edits
        self._model = model._meta.concrete_model
        self._unsaved = {_identity(edit.model, edit.key): edit for edit in edits.values()}
        self._loaded: dict[int, tuple[Model, dict[str, Any]]] = {}  # By each instance's id().
        self._updating: set[Any] = set()  # The tables that the present save() has yet to write.
        self._written: set[Any] = set()  # Those that anything else has written to.
        self._logged: list[Any] = []
        self._saved: list[Model] = []

    @property
    def key(self) -> Any:
        """The key of the row that the admin saved, or None.

        The admin's log entry is trusted first, since a hook may have saved other rows before it.
        """
        keys = self._logged[-1:] or [row.pk for row in self._saved[:1]]
        return self._model._meta.pk.to_python(keys[0]) if keys else None

    def form_class(self, base: Any) -> Any:
        """For a form, or a formset."""

        def adapt(made: Any) -> None:
            made.full_clean = partial(self._full_clean, made)
            if isinstance(made, forms.BaseFormSet):  # Its limit is for a count that may be forged.
                made.absolute_max = sys.maxsize

        return _adapted(base, adapt)

    @contextmanager
    def watching(self, request: Any) -> Iterator[None]:
        forms_of_ours = adjusting(
            self._admin,
            get_form=self.form_class,
            get_inline_instances=_hooked,
            get_formset=self.form_class,
        )
        with forms_of_ours, watcher.listening(self._note_write), ExitStack() as stack:
            for model in {edit.model for edit in self._edits.values()}:
                stack.enter_context(_receiving(signals.post_init, self._note_load, model))
            stack.enter_context(_receiving(signals.pre_save, self._before_save))
            stack.enter_context(_receiving(signals.post_save, self._note_log_entry, LogEntry))
            yield

    def _full_clean(self, made: Any) -> None:
        if isinstance(made, forms.BaseFormSet):
            existing = made.initial_forms
        else:
            existing = [] if made.instance._state.adding else [made]
        posted = [form for form in existing if form.is_bound and form.prefix in self._edits]
        for form in posted:
            self._edits[form.prefix].prepare(form)
        type(made).full_clean(made)
        for form in posted:
            self._edits[form.prefix].restore(form.instance)

    def _note_load(self, instance: Model, **kwargs: Any) -> None:
        if _identity(type(instance), instance.pk) in self._unsaved:
            self._loaded[id(instance)] = (instance, _values_of(instance))

    def _note_write(self, statement: watcher.Statement, run: Callable[[], Any]) -> Any:
        if statement.is_write:
            if statement.model not in self._updating:
                self._written.add(statement.model)
            self._updating.discard(statement.model)
        return run()

    def _note_log_entry(self, instance: LogEntry, **kwargs: Any) -> None:
        model = instance.content_type and instance.content_type.model_class()
        if model and model._meta.concrete_model is self._model and instance.object_id != "None":
            self._logged.append(instance.object_id)

    def _before_save(self, instance: Any, using: str, **kwargs: Any) -> None:
        if isinstance(instance, self._model):
            self._saved.append(instance)
        if (edit := self._unsaved.pop(_identity(type(instance), instance.pk), None)) is None:
            return
        edit.restore(instance, is_saving=True)
        tables = _tables_of(type(instance))
        # What the site's own code wrote to the row is for this save to overwrite, as in a browser.
        if id(instance) in self._loaded and self._written.isdisjoint(tables):
            _lock(instance, tables, using)
            self._take_in_edits(edit, instance, using)
            self._updating = set(tables)

    def _take_in_edits(self, edit: Edit, row: Any, database: str) -> None:
        rows: QuerySet[Any] = QuerySet(type(row), using=database).filter(pk=row.pk)
        if (present := rows.first()) is None:  # Django would insert it again.
            raise edit.deleted_meanwhile()
        loaded, ours, theirs = self._loaded[id(row)][1], _values_of(row), _values_of(present)
        for column in row._meta.concrete_fields:
            name = column.attname
            is_left = column.name not in edit.sent and name in loaded
            if is_left and ours[name] == loaded[name] != theirs[name]:
                setattr(row, name, theirs[name])


def _lock(row: Any, tables: list[Any], database: str) -> None:
    """As its UPDATEs are about to: table by table, and without shutting out foreign keys."""
    connection = connections[database]
    if connection.in_atomic_block and connection.features.has_select_for_update:
        for table in tables:
            key = getattr(row, table._meta.pk.attname)
            list(rows_to_lock(table, database).filter(pk=key).values_list("pk"))


def _tables_of(model: Any) -> list[Any]:
    """In the order in which save() writes them."""
    model = model._meta.concrete_model
    return [*(table for parent in model._meta.parents for table in _tables_of(parent)), model]


def _identity(model: Any, key: Any) -> tuple[Any, str]:
    return model._meta.concrete_model, str(key)


def _values_of(row: Any) -> dict[str, Any]:
    """Less the deferred columns, which save() does not write."""
    values = vars(row)
    names = [column.attname for column in row._meta.concrete_fields]
    return {name: _copy_of(values[name]) for name in names if name in values}


def _copy_of(value: Any) -> Any:
    """Code may change one of these in place."""
    if isinstance(value, FieldFile):
        return value.name
    return copy.deepcopy(value) if isinstance(value, dict | list) else value


def _hooked(inlines: Iterable[Any]) -> list[Any]:
    """An inline of django-nested-admin has inlines of its own."""
    inlines = list(inlines)
    for inline in inlines:
        hook_into(inline, "get_formset", "get_inline_instances")
    return inlines


def _adapted(base: Any, adapt: Callable[[Any], None]) -> Any:
    """Like `base`, but `adapt` is given what it makes.

    To pass a form the request, sites use a partial, or a __new__() that gives another class.
    """

    def build(make: Any, /, *args: Any, **kwargs: Any) -> Any:
        made = make(args[0]) if make is object.__new__ else make(*args, **kwargs)
        adapt(made)
        return made

    if not isinstance(base, type):
        return update_wrapper(partial(build, base), base)
    # Past the metaclass, which would build anew the fields that the site may have altered.
    metaclass: Any = type(base)
    return type.__new__(
        metaclass, base.__name__, (base,), {"__new__": partial(build, base.__new__)}
    )


@contextmanager
def _receiving(signal: Signal, receive: Callable[..., None], sender: Any = None) -> Iterator[None]:
    thread = threading.get_ident()

    def receiver(**kwargs: Any) -> None:
        if threading.get_ident() == thread:
            receive(**kwargs)

    signal.connect(receiver, sender, weak=False)
    try:
        yield
    finally:
        signal.disconnect(receiver, sender)
