from django import forms
from django.contrib import admin, messages
from django.contrib.admin.helpers import ActionForm
from django.contrib.admin.sites import all_sites
from django.contrib.auth.admin import UserAdmin
from django.contrib.auth.models import Group
from django.contrib.contenttypes.admin import GenericTabularInline
from django.contrib.sessions.models import Session
from django.http import HttpResponse
from django.shortcuts import redirect, render
from django.template.response import TemplateResponse
from django.utils.html import format_html

import mcp_tools.admin
from tests.modeladmin.library.models import (
    Author,
    Book,
    Copy,
    Key,
    Loan,
    NewBook,
    Pass,
    Patron,
    Remark,
    Shelf,
)

site, desk = admin.AdminSite(), admin.AdminSite(name="desk")
all_sites -= {site, desk}  # Until this folder's tests run.
mail = []


class CopyInline(admin.TabularInline):
    model = Copy
    extra, max_num = 1, 3


class RemarkInline(GenericTabularInline):
    model = Remark
    extra = 1


class PriceFilter(admin.SimpleListFilter):
    title, parameter_name = "price band", "band"

    def lookups(self, request, model_admin):
        return [("low", "Under ten"), ("high", "Ten or more")]

    def queryset(self, request, books):
        tests = {"low": {"price__lt": 10}, "high": {"price__gte": 10}}
        return books.filter(**tests.get(self.value(), {}))


class BookForm(forms.ModelForm):
    class Meta:
        localized_fields = ["price"]
        widgets = {"pin": forms.PasswordInput}

    def clean(self):
        if self.cleaned_data.get("state") == "out" and self.cleaned_data.get("is_new"):
            raise forms.ValidationError("A new book cannot be out.")


class MoveForm(forms.Form):
    _selected_action = forms.CharField(widget=forms.MultipleHiddenInput)
    shelf = forms.ModelChoiceField(Shelf.objects.order_by("code"))
    note = forms.CharField(required=False, initial="Moved.")


@admin.register(Book, site=site)
class BookAdmin(admin.ModelAdmin):
    form = BookForm
    list_display = ["name", "author", "price", "is_new", "badge", "pin"]
    list_filter = ["state", "is_new", "author", "bought_at", "branch", PriceFilter]
    search_fields = ["name"]
    date_hierarchy = "listed_at"
    ordering = ["name"]
    list_per_page = 3
    prepopulated_fields = {"slug": ["name"]}
    inlines = [CopyInline, RemarkInline]
    actions = ["lend", "spoil", "export", "move", "review", "elsewhere", "announce"]

    def badge(self, book):
        return format_html("<b>{}</b><script>x()</script>", book.name)

    def get_queryset(self, request):
        books = super().get_queryset(request)
        return books if request.user.is_superuser else books.filter(branch=request.branch)

    def get_readonly_fields(self, request, obj=None):
        return ["edited_by"] if request.user.is_superuser else ["edited_by", "branch"]

    def has_change_permission(self, request, obj=None):
        is_closed = obj is not None and obj.name == "Codex" and not request.user.is_superuser
        return super().has_change_permission(request, obj) and not is_closed

    def save_model(self, request, obj, form, change):
        obj.edited_by = request.user.email
        super().save_model(request, obj, form, change)
        if obj.name == "Banned":
            self.message_user(request, "That book is banned.", messages.ERROR)

    @admin.action(permissions=["change"])
    def lend(self, request, books):
        self.message_user(request, f"{books.update(state='out')} lent.")

    @admin.action(permissions=["change"])
    def spoil(self, request, books):
        books.update(name="Spoilt")
        self.message_user(request, "The printer is down.", messages.ERROR)

    def export(self, request, books):
        headers = {"Content-Disposition": 'attachment; filename="books.csv"'}
        return HttpResponse("\n".join(book.name for book in books), "text/csv", headers=headers)

    @admin.action(permissions=["change"])
    def move(self, request, books):
        if "cancel" in request.POST:
            return None
        initial = {"_selected_action": request.POST.getlist("_selected_action")}
        form = MoveForm(request.POST if "apply" in request.POST else None, initial=initial)
        if not form.is_valid():
            return render(request, "library/form.html", {"form": form, "title": "Move where?"})
        for book in books:
            book.shelves.set([form.cleaned_data["shelf"]])
        self.message_user(request, form.cleaned_data["note"])
        return redirect(request.get_full_path())

    def review(self, request, books):
        books.update(notes="Under review")
        return TemplateResponse(request, "admin/base.html", {"books": books})

    def elsewhere(self, request, books):
        return redirect("/wizard/?ids=1")

    def announce(self, request, books):
        mail.extend(books)


@admin.register(NewBook, site=site)
class NewBookAdmin(admin.ModelAdmin):
    fields = ["name", "slug", "author"]
    ordering = ["name"]

    def get_queryset(self, request):
        return super().get_queryset(request).filter(is_new=True)


class RenameForm(ActionForm):
    suffix = forms.CharField(max_length=3)


@admin.register(Shelf, site=site)
class ShelfAdmin(admin.ModelAdmin):
    action_form = RenameForm
    actions = ["rename"]
    ordering = ["code"]

    def formfield_for_dbfield(self, db_field, request, **kwargs):
        if db_field.name == "keeper":
            names = Author.objects.values_list("name", "name")
            return forms.ChoiceField(choices=[("", ""), *names], required=False)
        return super().formfield_for_dbfield(db_field, request, **kwargs)

    @admin.action(permissions=["change"])
    def rename(self, request, shelves):
        shelves.update(name=request.POST["suffix"])


@admin.register(Loan, site=site)
class LoanAdmin(admin.ModelAdmin):
    raw_id_fields = ["book"]
    ordering = ["name"]

    def has_delete_permission(self, request, obj=None):
        is_own = obj is not None and obj.clerk.username == request.user.email
        return is_own and super().has_delete_permission(request, obj)


class KeyInline(admin.StackedInline):
    model = Key


@admin.register(Patron, site=site)
class StaffAdmin(UserAdmin):
    list_display = ["username", "password", "auth_token", "auth_token__key"]
    actions = ["issue_keys"]

    def get_inlines(self, request, obj):
        return [KeyInline] if obj else []

    def issue_keys(self, request, users):
        for user in users:
            self.message_user(request, Key.objects.get_or_create(user=user)[0].key)


mcp_tools.admin.register(site)
site.register([Group, Key, Pass, Session])
desk.register(Book, fields=["name", "state"], ordering=["name"])
desk.register(Author, ordering=["name"])
desk.register(Patron, fields=["username", "password"], ordering=["username"])
