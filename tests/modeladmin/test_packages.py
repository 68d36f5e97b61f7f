"""The admins of other packages, as they are released."""

import datetime
import json

import pytest
from django.apps import apps
from django.contrib import admin
from django.contrib.admin import helpers, options
from django.contrib.admin.views import main
from django.contrib.auth.management import create_permissions
from django.contrib.auth.models import Permission
from django.db import connection
from django.shortcuts import redirect
from django.test import modify_settings, override_settings
from unfold.sites import UnfoldAdminSite

from mcp_tools.models import Change, ToolCall
from tests.modeladmin.library.models import Author, Book
from tests.site.desk.models import Member
from tests.support.http import text_of

OPENS = datetime.datetime(2026, 7, 1, 9, 30, 0, 250, tzinfo=datetime.UTC)
APPS = ["constance", "django_fsm", "django_object_actions", "import_export", "safedelete"]
SETTINGS = {
    "CONSTANCE_BACKEND": "constance.backends.database.DatabaseBackend",
    "CONSTANCE_ADDITIONAL_FIELDS": {
        "hidden": ["django.forms.CharField", {"widget": "django.forms.PasswordInput"}]
    },
    "CONSTANCE_CONFIG": {
        "BANNER": (" Hello ", ""),
        "MAX_LOANS": (3, ""),
        "IS_OPEN": (True, ""),
        "OPENS": (OPENS, ""),
        "STRIPE_API_KEY": ("sk_live_0123456789", ""),
        "DOOR": ("open sesame", "", "hidden"),
    },
    "DJANGO_OBJECT_ACTIONS_DEFAULT_HTTP_METHOD": "GET",
}


@pytest.fixture(scope="module", autouse=True)
def packages(library, django_db_blocker):
    with (
        override_settings(**SETTINGS),
        modify_settings(INSTALLED_APPS={"append": [*APPS, "tests.modeladmin.studio"]}),
    ):
        from constance.admin import Config

        admin.site._registry.pop(Config, None)
        models = [apps.get_model("constance.Constance")]
        models += apps.get_app_config("studio").get_models()
        with django_db_blocker.unblock(), connection.schema_editor() as editor:
            for model in models:
                editor.create_model(model)
        yield
        with django_db_blocker.unblock(), connection.schema_editor() as editor:
            for model in models:
                editor.delete_model(model)


def names():
    return list(Author.objects.order_by("pk").values_list("name", flat=True))


def test_safedelete_restores_what_it_deleted(serve):
    from safedelete.admin import SafeDeleteAdmin

    sketches = (Sketch := apps.get_model("studio.Sketch")).objects
    sketches.bulk_create([Sketch(pk=1, title="Owl"), Sketch(pk=2, title="Fox")])
    boss = serve({Sketch: SafeDeleteAdmin})
    assert "did nothing" in boss.failure("undelete_selected_studio_sketch", ids=[1])
    boss.value("delete_selected_studio_sketch", ids=[1, 2])
    assert not sketches.exists()
    said = boss.value("undelete_selected_studio_sketch", ids=[1])
    assert (said, sketches.get().title) == (
        {"messages": ["Successfully undeleted 1 sketch."]},
        "Owl",
    )
    boss.value("hard_delete_soft_deleted_studio_sketch", ids=[2])
    assert Sketch.all_objects.count() == 1


class TestTransitions:
    @pytest.fixture
    def boss(self, serve, monkeypatch):
        from django_fsm.admin import FSMAdminMixin

        monkeypatch.setattr(admin.site, "each_context", lambda request: {})  # It knows no other.
        create_permissions(apps.get_app_config("studio"), verbosity=0)

        class PostAdmin(FSMAdminMixin, admin.ModelAdmin):
            fsm_fields = ["state"]

        (Post := apps.get_model("studio.Post")).objects.create(pk=1, title=" Spring ")
        return serve({Post: PostAdmin})

    def post(self):
        return apps.get_model("studio.Post").objects.values_list("title", "state", "note").get()

    def test_one_is_taken_by_its_label_and_the_row_is_kept(self, boss):
        assert "'Put it live'" in boss.failure("press_studio_post", id=1)
        said = boss.value("press_studio_post", id=1, button="put it live")
        assert said == {"messages": ["FSM transition 'publish' succeeded."]}
        assert self.post() == (" Spring ", "published", "")
        assert "no button" in boss.failure("press_studio_post", id=1, button="publish")

    def test_its_form_takes_values(self, boss):
        def reject(**values):
            return text_of(
                boss.call_tool("press_studio_post", id=1, button="reject", values=values)
            )

        assert "values.reason: Ensure" in reject(reason="x" * 11)
        assert "succeeded" in reject(reason="Dull")
        assert self.post()[1:] == ("rejected", "Dull")

    def test_one_that_fails_is_an_error(self, boss):
        assert "printer is down" in boss.failure("press_studio_post", id=1, button="print")

    def test_only_the_users_own_are_offered(self, boss, agent):
        user = Member.objects.get(email="clerk")
        user.user_permissions.add(Permission.objects.get(codename="change_post"))
        clerk = agent("clerk", registry=boss.registry)
        assert "Say which" in clerk.failure("press_studio_post", id=1, button="pin")
        boss.value("press_studio_post", id=1, button="pin")
        assert self.post()[1] == "pinned"


@pytest.mark.parametrize("kind", ["a", "form"])
def test_object_actions_are_buttons(serve, kind):
    from django_object_actions import DjangoObjectActions, action, takes_instance_or_queryset

    class AuthorAdmin(DjangoObjectActions, admin.ModelAdmin):
        change_actions, changelist_actions = ["shout", "purge"], ["hush"]
        actions = ["purge"]

        @action(label="Shout it", button_type=kind)
        def shout(self, request, author):
            Author.objects.filter(pk=author.pk).update(name=author.name.upper())

        @action(button_type=kind)
        def hush(self, request, authors):
            authors.update(name="-")

        @action(button_type=kind)
        @takes_instance_or_queryset
        def purge(self, request, authors):
            authors.update(name="Gone")

    boss = serve({Author: AuthorAdmin})
    assert boss.failure("press_library_author", id=101).endswith("press: 'Shout it'.")
    assert "its own tool" in boss.failure("press_library_author", id=101, button="Purge")
    assert boss.value("press_library_author", id=101, button="Shout it") == {"messages": []}
    assert names() == ["ANN LEE", "Ann Roe", "Old Tom"]
    boss.value("press_on_list_library_author", button="Hush")
    assert names() == ["-"] * 3


def test_views_that_no_button_leads_to_give_no_tool(serve):
    from simple_history.admin import SimpleHistoryAdmin
    from treebeard.admin import TreeAdmin

    boss = serve({Author: SimpleHistoryAdmin, Book: TreeAdmin})
    names = {*boss.registry.tools}
    assert "list_library_book" in names and not any("press" in name for name in names)


@pytest.mark.parametrize("site_class", [UnfoldAdminSite])
def test_unfolds_actions_for_a_list_and_its_rows_are_buttons(serve, settings, monkeypatch):
    from unfold.admin import ModelAdmin
    from unfold.decorators import action

    # Its views replace these for good.
    monkeypatch.setattr(helpers, "AdminForm", helpers.AdminForm)
    monkeypatch.setattr(helpers, "Fieldline", helpers.Fieldline)
    monkeypatch.setattr(main, "IGNORED_PARAMS", main.IGNORED_PARAMS)
    monkeypatch.setattr(options, "all_valid", options.all_valid)
    settings.TEMPLATES = [*settings.TEMPLATES]  # So that no template is cached, or stays so.
    settings.INSTALLED_APPS = ["unfold.apps.BasicAppConfig", *settings.INSTALLED_APPS]

    class AuthorAdmin(ModelAdmin):
        actions_list, actions_row = ["hush"], ["shout"]

        @action(description="Hush all")
        def hush(self, request):
            Author.objects.update(name="-")
            return redirect("/unusual/library/author/")

        @action(description="Shout it")
        def shout(self, request, object_id):
            Author.objects.filter(pk=object_id).update(name="LOUD")
            return redirect("/unusual/library/author/")

    boss = serve({Author: AuthorAdmin})
    assert boss.failure("press_on_list_library_author").endswith("press: 'Hush all'.")
    boss.value("press_on_list_library_author", button="Hush all")
    boss.value("press_library_author", id=102, button="Shout it")
    assert names() == ["-", "LOUD", "-"]


class TestImportExport:
    @pytest.fixture
    def boss(self, serve):
        from import_export.admin import ExportActionModelAdmin, ImportExportMixin

        class AuthorAdmin(ImportExportMixin, ExportActionModelAdmin):
            ordering = ["pk"]

        return serve({Author: AuthorAdmin}, capabilities={})

    @pytest.mark.filterwarnings("ignore:The 'get_valid_export_item_pks")
    def test_the_action_exports_the_chosen_rows_and_columns(self, boss):
        name = "export_admin_action_library_author"
        assert "csv" in boss.failure(name, ids=[101])
        result = boss.call_tool(name, ids=[101, 103], format="csv", authorresource_is_retired=False)
        assert result.content[0].resource.text.split("\r\n")[:-1] == [
            "id,name",
            "101,Ann Lee",
            "103,Old Tom",
        ]

    def test_the_lists_buttons_export_and_import(self, boss):
        name = "press_on_list_library_author"
        result = boss.call_tool(name, button="Export", values={"format": "json"})
        assert len(json.loads(result.content[0].resource.text)) == 3
        file = {"name": "authors.csv", "text": "id,name,is_retired\n101,Ann,maybe\nx,Zoe,0\n"}
        values = {"format": "csv", "import_file": file}
        assert "did nothing" in boss.failure(name, button="Import", values=values)
        file["text"] = "id,name\n101,Ann\n200,Zoe\n"
        assert "1 new, 1 updated" in str(boss.value(name, button="Import", values=values))
        assert names() == ["Ann", "Ann Roe", "Old Tom", "Zoe"]


class TestConstance:
    @pytest.fixture
    def boss(self, serve):
        from constance.admin import Config, ConstanceAdmin

        return serve({Config: ConstanceAdmin})

    def stored(self):
        from constance.utils import get_values

        return get_values()

    def test_settings_are_shown_without_their_secrets(self, boss):
        shown = boss.value("view_constance_config")
        assert (shown["MAX_LOANS"], shown["IS_OPEN"], shown["BANNER"]) == (3, True, " Hello ")
        assert datetime.datetime.fromisoformat(shown["OPENS"]) == OPENS
        assert shown["STRIPE_API_KEY"] == shown["DOOR"] == "********"
        assert boss.registry.left_out == {}

    def test_a_change_keeps_the_others(self, boss):
        before = self.stored()
        boss.value("change_constance_config", MAX_LOANS=5, IS_OPEN=False)
        assert self.stored() == before | {"MAX_LOANS": 5, "IS_OPEN": False}
        boss.value("change_constance_config", **boss.value("view_constance_config") | {"DOOR": "x"})
        assert self.stored() == before | {"MAX_LOANS": 5, "IS_OPEN": False, "DOOR": "x"}

    def test_its_fields_are_published_and_a_password_is_not_logged(self, boss):
        fields = boss.tools()["change_constance_config"].input_schema["properties"]
        assert (fields["MAX_LOANS"]["type"], fields["DOOR"]["format"]) == ("integer", "password")
        boss.value("change_constance_config", DOOR="mellon")
        assert "mellon" not in str(ToolCall.objects.get().arguments)

    def test_a_password_is_masked_in_recorded_changes_whatever_its_name(self, boss):
        for password in ("mellon", "swordfish"):
            boss.value("change_constance_config", DOOR=password, MAX_LOANS=7654)
        recorded = str([*Change.objects.values()])
        assert "7654" in recorded
        assert not any(each in recorded for each in ("open sesame", "mellon", "swordfish"))

    def test_a_change_is_in_no_batch_as_its_backend_may_not_roll_back(self, boss):
        rows = [{"MAX_LOANS": 5}]
        refusal = boss.failure("run_batch", name="change_constance_config", rows=rows)
        assert "cannot be in a batch" in refusal and self.stored()["MAX_LOANS"] == 3

    @pytest.mark.parametrize("stray", [{"then": {"a": 1}}, {"button": "Other"}, {"dry_run": True}])
    def test_a_stray_argument_is_refused_before_anything_is_saved(self, boss, monkeypatch, stray):
        from constance.backends.database import DatabaseBackend

        saved = {}  # As in Redis, where no rollback reaches.
        monkeypatch.setattr(DatabaseBackend, "set", saved.__setitem__)
        assert min(stray) in boss.failure("change_constance_config", MAX_LOANS=5, **stray)
        assert saved == {}
        boss.value("change_constance_config", MAX_LOANS=5)
        assert saved["MAX_LOANS"] == 5

    def test_mistakes_are_named(self, boss):
        assert "MAX_LOANS" in boss.failure("change_constance_config", MAX_LOAN=5)
        assert "MAX_LOANS: This field" in boss.failure("change_constance_config", MAX_LOANS=None)

    def test_it_is_for_those_whom_its_admin_admits(self, boss, agent):
        assert agent("clerk", registry=boss.registry).tools() == {}
