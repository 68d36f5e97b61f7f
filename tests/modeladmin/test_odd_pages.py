"""Pages of the site's own making: an action's further pages, buttons, and replaced pages."""

import datetime
import json
from contextlib import suppress
from functools import partial

import pytest
from django import forms
from django.contrib import admin
from django.contrib.admin.models import CHANGE, LogEntry
from django.contrib.admin.widgets import AdminSplitDateTime
from django.core.mail import send_mail
from django.http import HttpResponse
from django.shortcuts import redirect, render
from django.template.backends.django import Template
from django.template.response import TemplateResponse
from django.urls import path
from django.utils.html import format_html

from mcp_tools import Registry
from mcp_tools.modeladmin import register_admin
from mcp_tools.models import AccessToken, StoredCall, ToolCall
from mcp_tools.protocol.errors import MCPError
from tests.modeladmin.library.models import Author, Book
from tests.site.desk.models import Member
from tests.support.http import text_of

LIST = "/unusual/library/author/"


class NameForm(forms.Form):
    name = forms.CharField(max_length=5)


def show(request, **context):
    return render(request, "library/form.html", context)


def name_of(pk=101):
    return Author.objects.get(pk=pk).name


@pytest.fixture
def acting(serve):
    def acting(action, **options):
        return serve({Author: type("Admin", (admin.ModelAdmin,), {"actions": [action]})}, **options)

    return acting


# An action's pages


def test_a_plain_question_is_answered_with_yes(acting, mailoutbox):
    def rename(model_admin, request, authors):
        if "yes" not in request.POST:
            return show(request, rows=authors, buttons=["no", "yes"])
        send_mail("Renamed", "", None, ["someone@example.com"])
        authors.update(name="Sure")
        return None

    boss = acting(rename)
    assert "Unknown argument" in boss.failure("rename_library_author", ids=[101], dry_run=True)
    assert boss.value("rename_library_author", ids=[101]) == {"messages": []}
    assert (name_of(), name_of(102), len(mailoutbox)) == ("Sure", "Ann Roe", 1)


def test_among_several_buttons_none_is_guessed(acting, agent):
    def judge(model_admin, request, authors):
        if verdicts := {"accept", "reject"} & {*request.POST}:
            authors.update(name=min(verdicts))
            return None
        return show(request, rows=authors, buttons=["accept", "reject", "cancel"])

    boss = acting(judge, capabilities={})
    assert '["Accept", "Reject"]' in boss.failure("judge_library_author", ids=[101])
    assert "Say which" in boss.failure("judge_library_author", ids=[101], button="Maybe")
    boss.value("judge_library_author", ids=[101], button="reject")
    asked = agent("boss", registry=boss.registry, answers=[{"button": "Accept"}])
    asked.value("judge_library_author", ids=[102])
    assert (name_of(), name_of(102)) == ("reject", "accept")


def test_a_lone_cancel_is_pressed_only_where_that_is_the_action(serve):
    def cancel_rest(model_admin, request, authors):
        if "cancel" not in request.POST:
            return show(request, rows=authors, buttons=["cancel"])
        authors.update(name="Cancelled")
        return None

    def report(model_admin, request, authors):
        return cancel_rest(model_admin, request, authors)

    boss = serve({Author: type("Admin", (admin.ModelAdmin,), {"actions": [cancel_rest, report]})})
    assert "needs a browser" in boss.failure("report_library_author", ids=[101])
    boss.value("cancel_rest_library_author", ids=[101])
    assert name_of() == "Cancelled"


def test_a_button_that_follows_the_work_is_not_pressed(acting):
    def rename(model_admin, request, authors):
        if "apply" not in request.POST and "undo" not in request.POST:
            return show(request, rows=authors)
        authors.update(name="Undone" if "undo" in request.POST else "Done")
        return show(request, rows=authors, buttons=["undo"], words="All renamed.")

    result = acting(rename).value("rename_library_author", ids=[101])
    assert name_of() == "Done" and "All renamed." in result["text"]
    assert "further form" in result["notice"]


def test_a_form_that_is_ignored_is_no_success(acting):
    def stall(model_admin, request, authors):
        return show(request, rows=authors, words="The ledger is closed.")

    assert "The ledger is closed." in acting(stall).failure("stall_library_author", ids=[101])


def test_a_page_does_not_lead_to_another_action(acting):
    def tidy(model_admin, request, authors):
        request.POST = {"action": "delete_selected"}
        return show(request, rows=authors, buttons=["post"])

    assert "delete_selected" in acting(tidy).failure("tidy_library_author", ids=[103])
    assert name_of(103) == "Old Tom"


def test_a_view_that_redirects_is_not_taken_at_its_word(acting):
    class Form(NameForm):
        note = forms.CharField(required=False)

    def rename(model_admin, request, authors):
        if "apply" not in request.POST:
            return show(request, rows=authors, form=Form())
        if (form := NameForm(request.POST)).is_valid():
            authors.update(name=form.cleaned_data["name"])
        return None

    failure = partial(acting(rename).failure, "rename_library_author", ids=[101])
    assert "name: Ensure" in failure(name="Too long")
    assert "note: The admin ignores" in failure(name="Zoe", note="Hello")
    assert name_of() == "Ann Lee"


def test_a_django_form_takes_values_as_in_an_add(acting):
    class Form(forms.Form):
        when = forms.SplitDateTimeField(widget=AdminSplitDateTime)
        book = forms.ModelChoiceField(Book.objects, widget=forms.TextInput)

    def date(model_admin, request, authors):
        form = Form(request.POST if "apply" in request.POST else None, prefix="on")
        if not form.is_valid():
            return TemplateResponse(request, "library/form.html", {"form": form, "rows": authors})
        Book.objects.filter(pk=form.cleaned_data["book"].pk).update(
            bought_at=form.cleaned_data["when"]
        )
        return None

    acting(date).value("date_library_author", ids=[101], when="2026-07-01T09:30Z", book="Codex")
    moment = datetime.datetime(2026, 7, 1, 9, 30, tzinfo=datetime.UTC)
    assert Book.objects.get(bought_at=moment).name == "Codex"


@pytest.mark.parametrize("respond", [render, TemplateResponse])
def test_what_is_typed_into_a_password_input_is_not_logged(acting, respond):
    class Form(forms.Form):
        pin = forms.CharField(widget=forms.PasswordInput)

    def unlock(model_admin, request, authors):
        if "apply" not in request.POST:
            return respond(request, "library/form.html", {"form": Form(), "rows": authors})
        authors.update(name=f"Pin {request.POST['pin']}")
        return None

    boss = acting(unlock)
    boss.value("unlock_library_author", ids=[101], pin="mellon")
    call = ToolCall.objects.get()
    assert (call.arguments, name_of()) == ({"ids": [101], "pin": "********"}, "Pin mellon")
    assert call.changes.exists() and "mellon" not in str([*call.changes.values()])
    boss.value("run_batch", name="unlock_library_author", rows=[{"ids": [102], "pin": "friend"}])
    assert "friend" not in str(ToolCall.objects.get(tool="run_batch").arguments)


class TestValuesThatHaveNotReachedTheirForm:
    VALUES = {"pin": "mellon", "why": "Locked out"}
    MASKED = {"pin": "********", "why": "********"}

    class Form(forms.Form):
        pin = forms.CharField(widget=forms.PasswordInput)
        why = forms.CharField()

    @pytest.fixture
    def unlocking(self, serve):
        def unlock(request, rows=()):
            if "apply" not in request.POST or not (form := self.Form(request.POST)).is_valid():
                return show(request, form=self.Form(), rows=rows)
            Author.objects.filter(pk=101).update(is_retired=form.cleaned_data == self.VALUES)
            return redirect(LIST)

        class AuthorAdmin(Buttons):
            actions = ["unlock"]

            def unlock(self, request, authors):
                return unlock(request, authors)

            def shout(self, request, pk):
                return unlock(request)

            def delete_view(self, request, object_id):
                return unlock(request)

        return partial(serve, {Author: AuthorAdmin})

    def kept(self):
        stored = StoredCall.objects.values_list("masked_arguments", flat=True)
        return str([*ToolCall.objects.values(), *stored])

    def test_they_are_masked_while_the_call_waits(self, unlocking, agent):
        boss = unlocking({"unlock_*": {"approval": True}})
        call_id = boss.value("unlock_library_author", ids=[101], **self.VALUES)["call_id"]
        assert ToolCall.objects.get().arguments == {"ids": [101], **self.MASKED}
        assert "mellon" not in self.kept()
        assert "Locked out" in StoredCall.objects.get().review
        Member.objects.create(email="deputy", is_staff=True, is_superuser=True)
        agent("deputy", registry=boss.registry).approve(call_id)
        boss.finish(call_id)
        assert Author.objects.get(pk=101).is_retired
        assert "mellon" not in self.kept() and "Locked out" in self.kept()

    @pytest.mark.parametrize("values", [VALUES, json.dumps(VALUES)])
    def test_they_are_masked_if_it_fails_first(self, unlocking, values):
        boss = unlocking()
        boss.failure("press_library_author", id=101, button="Absent", values=values)
        boss.value("press_library_author", id=101, button="Shout", values=values)
        logged = [call.arguments["values"] for call in ToolCall.objects.order_by("pk")]
        assert logged == [self.MASKED, self.MASKED | {"why": "Locked out"}]

    def test_so_are_those_in_a_batch_or_for_a_replaced_page(self, unlocking):
        boss = unlocking({"delete_library_*": {"approval": True}})
        rows = [{"ids": [999], **self.VALUES}, {"ids": [101], "then": self.VALUES}]
        boss.failure("run_batch", name="unlock_library_author", rows=rows)
        boss.failure("delete_library_author", id=101, pim="mellon")
        boss.value("delete_library_author", id=101, **self.VALUES)
        assert "mellon" not in self.kept() and "999" in self.kept()

    @pytest.mark.parametrize(
        "name, sql",
        [
            ("unlock", "SELECT '[101]' AS ids, 'mellon' AS pin, 'Locked out' AS why"),
            ("unlock", "SELECT '[999]' AS ids, 'mellon' AS pin"),
            ("unlock", "SELECT '[101]' AS ids, 'mellon' AS pin WHERE 0"),
            ("unlock", "SELECT '[101]' AS ids 'mellon' AS pin"),
            ("unlock", "SELECT '[101]' AS ids, 'mellon AS pin"),
            ("unlock", "SELECT '[101]' AS ids, 'mellon'"),
            ("unlock", "SELECT '[101]' AS ids, lower('mellon')"),
            ("unlokc", "SELECT '[101]' AS ids, 'mellon' AS pin"),
            ("change", "SELECT 101 AS id, 'mellon' AS password"),
        ],
    )
    def test_so_is_a_query_that_spells_one_out(self, unlocking, name, sql):
        with suppress(MCPError):
            unlocking().call_tool("run_batch", name=f"{name}_library_author", sql=sql)
        assert ToolCall.objects.exists() and "mellon" not in self.kept()

    def test_also_while_it_waits_but_not_if_it_gives_none(self, unlocking):
        boss, sql = unlocking({"unlock_*": {"approval": True}}), "SELECT '[101]' AS ids"
        boss.value("run_batch", name="unlock_library_author", sql=f"{sql}, 'mellon' AS pin")
        assert StoredCall.objects.exists() and "mellon" not in self.kept()
        boss.value("run_batch", name="unlock_library_author", sql=sql)
        assert ToolCall.objects.latest("pk").arguments["sql"] == sql


def test_an_entry_in_the_history_alone_is_no_change(acting):
    def update(model_admin, request, authors):
        if "apply" not in request.POST:
            return show(request, rows=authors)
        LogEntry.objects.log_actions(request.user.pk, authors, CHANGE)
        return None

    assert "No row" in acting(update).value("update_library_author", ids=[101])["notice"]


class Wizard(admin.ModelAdmin):
    actions = ["start", "divert"]

    def get_urls(self):
        return [path("wizard/<int:step>/", self.step), *super().get_urls()]

    def start(self, request, authors):
        request.session["ids"] = [author.pk for author in authors]
        return redirect(f"{LIST}wizard/1/")

    def divert(self, request, authors):
        return redirect(f"{LIST}101/delete/")

    def step(self, request, step):
        form = NameForm(request.POST or None)
        if not form.is_valid():
            return show(request, form=form)
        if step == 1:
            request.session["first"] = form.cleaned_data["name"]
            return redirect("../2/")
        name = f"{request.session['first']} {form.cleaned_data['name']}"
        Author.objects.filter(pk__in=request.session["ids"]).update(name=name)
        return redirect(LIST)


def test_an_action_goes_on_through_its_admins_own_views(serve):
    boss = serve({Author: Wizard}, capabilities={})

    def start(**arguments):
        return text_of(boss.call_tool("start_library_author", ids=[101], **arguments))

    assert "too, inside then:" in start(name="Zoe")
    assert "then.name: Ensure" in start(name="Zoe", then={"name": "Too long"})
    assert name_of() == "Ann Lee"
    start(name="Zoe", then={"name": "Kay"})
    assert name_of() == "Zoe Kay"
    assert "It goes on at" in boss.failure("divert_library_author", ids=[101])


# Buttons


class Buttons(admin.ModelAdmin):
    change_form_template = "library/buttons.html"
    links = {
        "Shout": "../shout/",
        "Password": "../password/",
        "Elsewhere": "/unusual/library/book/101/delete/",
        "Data": f"http://testserver{LIST}102/shout/",
        "Remove": "../delete/",
    }

    def get_urls(self):
        own = [path(f"<int:pk>/{name}/", self.shout) for name in ("shout", "password")]
        return [*own, *super().get_urls()]

    def change_view(self, request, object_id):
        return super().change_view(request, object_id, extra_context={"links": self.links})

    def shout(self, request, pk):
        send_mail("Shouted", "", None, ["someone@example.com"])
        Author.objects.filter(pk=pk).update(name="LOUD")
        return redirect(LIST)

    def response_change(self, request, author):
        if "_retire" in request.POST:
            Author.objects.filter(pk=author.pk).update(is_retired=True)
            self.message_user(request, f"Because {request.POST['why']}.")
        return super().response_change(request, author)


def test_only_the_pages_own_buttons_are_offered(serve):
    boss = serve({Author: Buttons, Book: admin.ModelAdmin})
    assert {name for name in boss.tools() if "press" in name} == {"press_library_author"}
    assert boss.failure("press_library_author", id=101).endswith("'Retire', 'Ignored', 'Shout'.")
    for button in ("Save", "Password", "Elsewhere", "Data", "Remove"):
        assert "Say which" in boss.failure("press_library_author", id=101, button=button)
    assert "Say which" in boss.failure("press_library_author", id=103, button="Retire")
    assert "exist" in boss.failure("press_library_author", id=999, button="Shout")


def test_a_button_submits_the_row_as_it_is_with_what_the_template_adds(serve):
    Author.objects.update(name=" Ann ")
    boss = serve({Author: Buttons})
    said = boss.value("press_library_author", id=101, button="Retire", values={"why": "tired"})
    assert said["messages"][0] == "Because tired."
    assert Author.objects.values_list("name", "is_retired").get(pk=101) == (" Ann ", True)
    assert "No row" in boss.value("press_library_author", id=102, button="Ignored")["notice"]
    values = {"name": "Zoe"}
    assert "Unknown" in boss.failure("press_library_author", id=102, button="Retire", values=values)
    assert not Author.objects.get(pk=102).is_retired


def test_a_link_that_acts_is_a_write(serve, agent, mailoutbox):
    boss, arguments = serve({Author: Buttons}, {"press_*": {"approval": True}}), {"button": "Shout"}
    register_admin(boss.registry.tools["list_library_author"].handler.admin.admin_site,
                   registry=(default := Registry("default-options")))  # fmt: skip
    assert "press_library_author" not in agent("boss", registry=default).tools()
    reader = agent("boss", registry=boss.registry, auth=AccessToken(user=boss.user, read_only=True))
    with pytest.raises(MCPError):
        reader.call_tool("press_library_author", id=101, **arguments)
    call_id = boss.value("press_library_author", id=101, **arguments)["call_id"]
    assert (name_of(), mailoutbox) == ("Ann Lee", [])
    Member.objects.create(email="deputy", is_staff=True, is_superuser=True)
    agent("deputy", registry=boss.registry).approve(call_id)
    assert "notice" not in boss.finish(call_id).structured_content
    assert (name_of(), len(mailoutbox)) == ("LOUD", 1)


def test_a_link_given_values_that_nothing_takes_leaves_no_trace(serve, mailoutbox):
    boss = serve({Author: Buttons})
    assert "Unknown" in boss.failure("press_library_author", id=101, button="Shout", dry_run=True)
    failure = boss.failure("press_library_author", id=101, button="Shout", values={"a": 1})
    assert "undone" in failure and "outside the database stays" in failure
    assert (name_of(), mailoutbox) == ("Ann Lee", [])


class RowButtons(admin.ModelAdmin):
    list_display, list_per_page, ordering = ["name", "buttons"], 1, ["pk"]
    change_list_template = "admin/change_list.html"

    def buttons(self, author):
        return format_html(
            '<a href="{0}/call/Loud/">Shout</a> <a href="103/call/Data/">Website</a>'
            '<template><a href="{0}/call/Soft/"><img></a></template>'
            '<button name="retire" value="{0}" formnovalidate>Retire</button>',
            author.pk,
        )

    def get_urls(self):
        return [path("<int:pk>/call/<name>/", self.call), *super().get_urls()]

    def call(self, request, pk, name):
        Author.objects.filter(pk=pk).update(name=name)
        return redirect(request.headers.get("Referer", "/"))

    def changelist_view(self, request):
        if "retire" not in request.POST:
            return super().changelist_view(request)
        Author.objects.filter(pk=request.POST["retire"]).update(is_retired=True)
        return redirect(LIST)


def test_the_buttons_in_a_lists_row_are_that_rows(serve):
    boss = serve({Author: RowButtons})
    assert boss.failure("press_library_author", id=102).endswith("'Retire', 'Shout', 'Soft'.")
    assert "'Website' is not one" in boss.failure("press_library_author", id=102, button="Website")
    assert "no button" in boss.failure("press_on_list_library_author")
    for button in ("Shout", "Retire"):
        boss.value("press_library_author", id=102, button=button)
    rows = Author.objects.filter(pk__lt=103).order_by("pk").values_list("name", "is_retired")
    assert [*rows] == [("Ann Lee", False), ("Loud", True)]


def test_each_choice_of_a_menu_of_links_is_a_button(serve):
    class AuthorAdmin(RowButtons):
        change_list_template = "library/menu.html"  # As django-admin-extra-buttons' @choice makes.

    boss = serve({Author: AuthorAdmin})
    assert boss.failure("press_on_list_library_author").endswith("press: 'Shout'.")
    boss.value("press_on_list_library_author", button="Shout")
    assert name_of(102) == "Loud"


def test_a_row_that_the_list_hides_is_reached_by_the_filter_that_the_error_hints_at(serve):
    class Retired(admin.SimpleListFilter):
        title = parameter_name = "retired"

        def lookups(self, request, model_admin):
            return [("yes", "Yes")]

        def queryset(self, request, authors):
            return authors.filter(is_retired=self.value() == "yes")

    def recall(model_admin, request, rows):
        rows.update(name="Back")

    plain = type("Admin", (admin.ModelAdmin,), {"actions": [recall]})
    boss = serve({Author: type("Admin", (plain,), {"list_filter": [Retired]}), Book: plain})
    assert "as `filters`" in boss.failure("recall_library_author", ids=[103])
    assert "filters" not in boss.failure("recall_library_book", ids=[999])
    boss.value("recall_library_author", ids=[103], filters={"retired": "yes"})
    assert name_of(103) == "Back"


def test_a_link_in_a_table_that_follows_is_chosen_and_never_guessed(serve):
    class AuthorAdmin(RowButtons):
        actions = ["recover"]

        def recover(self, request, authors):
            row = '<tr><th><a href="{0}/call/Back/">May</a><td>{1}</tr>'
            rows = "".join(row.format(each.pk, each.name) for each in authors)
            return HttpResponse(f'<div id="content"><table>{rows}</table></div>')

    boss = serve({Author: AuthorAdmin}, capabilities={})
    failure = partial(boss.failure, "recover_library_author")
    assert '["May Ann Lee"]' in failure(ids=[101])
    assert failure(ids=[101, 102], button="roe").endswith("press: 'May Ann Roe'.")
    boss.value("recover_library_author", ids=[101, 102], button="May Ann Roe")
    assert (name_of(), name_of(102)) == ("Ann Lee", "Back")


@pytest.mark.skipif(not hasattr(admin, "ActionLocation"), reason="It came with Django 6.1.")
def test_an_action_that_is_only_on_a_rows_page_is_a_button(serve):
    class AuthorAdmin(admin.ModelAdmin):
        actions = ["shout"]

        @admin.action(description="Shout it", location=admin.ActionLocation.CHANGE_FORM)
        def shout(self, request, authors):
            authors.update(name="LOUD")

    serve({Author: AuthorAdmin}).value("press_library_author", id=101, button="Shout it")
    assert (name_of(), name_of(102)) == ("LOUD", "Ann Roe")


# Replaced pages


class Replaced(admin.ModelAdmin):
    def add_view(self, request):
        return self.edit(request, Author(pk=200))

    def change_view(self, request, object_id):
        return self.edit(request, Author.objects.get(pk=object_id))

    def edit(self, request, author):
        form = NameForm(request.POST or None, initial={"name": author.name})
        if not form.is_valid():
            return show(request, form=form)
        author.name = form.cleaned_data["name"]
        author.save()
        return redirect(LIST)

    def delete_view(self, request, object_id):
        if "apply" not in request.POST:
            return show(request)
        Author.objects.filter(pk=object_id, book=None).delete()
        return redirect(LIST)


def test_pages_that_the_site_has_replaced_are_filled_in(serve):
    boss = serve({Author: Replaced})
    assert "name: This field is required" in boss.failure("add_library_author")
    boss.value("add_library_author", name="Zoe")
    shown = boss.value("view_library_author", id=200)
    assert "name: Ensure" in boss.failure("change_library_author", id=200, name="Too long")
    assert "Unknown" in boss.failure("change_library_author", id=200, is_retired=True)
    boss.value("change_library_author", **shown | {"name": "Kay"})
    assert (shown["name"], name_of(200)) == ("Zoe", "Kay")
    assert "deleted nothing" in boss.failure("delete_library_author", id=101)
    boss.value("delete_library_author", id=200)
    assert not Author.objects.filter(pk=200).exists()


def test_standard_pages_that_are_rendered_early_are_read_with_no_patch(serve):
    def rendered(request, response):
        if not isinstance(response, TemplateResponse):
            return response
        return render(request, response.template_name, response.context_data)

    class AuthorAdmin(admin.ModelAdmin):
        def changelist_view(self, request):
            return rendered(request, super().changelist_view(request))

        def changeform_view(self, request, *args):
            return rendered(request, super().changeform_view(request, *args))

        def delete_view(self, request, object_id):
            return rendered(request, super().delete_view(request, object_id))

    boss = serve({Author: AuthorAdmin})
    assert boss.value("list_library_author")["count"] == 3
    assert "name: Ensure" in boss.failure("change_library_author", id=101, name="x" * 41)
    assert boss.value("change_library_author", id=101, name="Zoe")["is_retired"] is False
    assert "protected by" in boss.failure("delete_library_author", id=101)
    boss.value("delete_selected_library_author", ids=[103])
    assert not Author.objects.filter(pk=103).exists()
    assert not hasattr(Template.render, "__wrapped__")


def test_the_owner_is_told_of_a_model_whose_key_is_secret(serve, configure):
    configure(SECRET_FIELDS=["library.Author.id"])
    boss = serve({Author: admin.ModelAdmin})
    assert boss.tools() == {}
    assert "NOT_SECRET_FIELDS" in boss.registry.left_out["unusual:library.author"]
