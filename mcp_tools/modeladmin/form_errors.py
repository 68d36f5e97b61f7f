"""What is wrong with a filled-in page, by argument: before it is posted, and after."""

from collections.abc import Iterator
from contextlib import suppress
from typing import Any

from django.core.exceptions import NON_FIELD_ERRORS, ObjectDoesNotExist

from mcp_tools.declarations.django_forms.markup import text_of
from mcp_tools.declarations.django_forms.submissions import errors_of
from mcp_tools.modeladmin.filling import FilledPage
from mcp_tools.modeladmin.pages import Page
from mcp_tools.modeladmin.records import form_on, inlines_on, names_on, nested_in


def foreseen_errors(page: Page, filled: FilledPage) -> list[str]:
    """So that nobody is asked to confirm or approve what the forms will refuse."""
    admin_form, submission = form_on(page), filled.submission
    blank = admin_form.form
    try:
        form = type(blank)(submission.data, submission.files, instance=blank.instance)
    except (KeyError, TypeError):  # The admin gives it more than that, so only saving can tell.
        return []
    if not _is_conclusive(form, admin_form):
        return []
    problems = _form_errors(form, filled)
    for inline in inlines_on(page).values():
        # The site's code may count on what the view does to the row first, such as in save_form().
        with suppress(AttributeError, KeyError, ObjectDoesNotExist, TypeError, ValueError):
            problems += _foreseen_in(inline, form.instance, page, filled)
    return problems


def errors_on(page: Page, filled: FilledPage) -> list[str]:
    """Those of the page that came back from saving."""
    if "adminform" not in page.context or page.redirect:
        return []
    problems = _form_errors(page.context["adminform"].form, filled)
    for formset in _formsets_in(inlines_on(page)):
        problems += _formset_errors(formset, formset.forms, filled)
    # The admin lists them all, also for forms that are nowhere else in the context.
    return problems or [text_of(each) for each in page.context.get("errors", ())]


def _foreseen_in(inline: Any, parent: Any, page: Page, filled: FilledPage) -> list[str]:
    prefix, submission = inline.formset.prefix, filled.submission
    if prefix not in filled.changed_inlines:
        return []
    keywords = inline.model_admin.get_formset_kwargs(page.request, parent, inline.opts, prefix)
    keywords |= {"data": submission.data, "files": submission.files}
    formset = type(inline.formset)(**keywords)
    # The admin does not check the rows that the user may only view.
    forms = formset.forms if inline.has_change_permission else formset.extra_forms
    forms = [form for form in forms if not formset.data.get(form.add_prefix("DELETE"))]
    if not all(_is_conclusive(form, inline) for form in forms):
        return []
    return _formset_errors(formset, forms, filled)


def _is_conclusive(form: Any, layout: Any) -> bool:
    """A view may fill in, once posted, the fields that its page does not show."""
    shown = [name for name in names_on(layout) if name in form.fields and not form[name].is_hidden]
    return bool(form.errors.keys() <= {*shown, NON_FIELD_ERRORS})


def _formsets_in(inlines: dict[str, Any]) -> Iterator[Any]:
    for inline in inlines.values():
        yield inline.formset
        for row in inline:
            yield from _formsets_in(nested_in(row))


def _formset_errors(formset: Any, forms: list[Any], filled: FilledPage) -> list[str]:
    problems = [f"{formset.prefix}: {text_of(each)}" for each in formset.non_form_errors()]
    return problems + [problem for form in forms for problem in _form_errors(form, filled)]


def _form_errors(form: Any, filled: FilledPage) -> list[str]:
    path, given = filled.sent.get(form.prefix, (f"{form.prefix}.", {}))
    return list(errors_of(form, given, path))
