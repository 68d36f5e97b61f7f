"""Calls that write the rows of django-taggit and django-simple-history."""

from types import SimpleNamespace

import pytest
from django.apps import apps
from django.contrib import admin
from django.contrib.auth.management import create_permissions
from django.contrib.contenttypes.models import ContentType
from django.db import connection, models
from django.test import modify_settings

from mcp_tools.models import ToolCall, ToolSetting
from tests.admin.conftest import url
from tests.site.desk.models import Member
from tests.stored.conftest import start
from tests.support.http import text_of


@pytest.fixture(scope="module")
def blog(django_db_setup, django_db_blocker):
    with modify_settings(INSTALLED_APPS={"append": "taggit"}):
        from simple_history.models import HistoricalRecords
        from taggit.managers import TaggableManager
        from taggit.models import Tag

        admin.site.unregister(Tag)

        class Post(models.Model):  # noqa: DJ008
            title, text = models.TextField(), models.TextField()
            tags, history = TaggableManager(), HistoricalRecords(user_db_constraint=False)

            class Meta:
                app_label = "taggit"

        app = apps.get_app_config("taggit")
        with django_db_blocker.unblock(), connection.schema_editor() as editor:
            for model in app.get_models():
                editor.create_model(model)
        yield SimpleNamespace(app=app, Post=Post)
        with django_db_blocker.unblock(), connection.schema_editor() as editor:
            for model in reversed(list(app.get_models())):
                editor.delete_model(model)


@pytest.fixture
def post(blog, db):
    create_permissions(blog.app, verbosity=0)
    yield blog.Post.objects.create(title="Tea")
    ContentType.objects.clear_cache()


@pytest.fixture
def call_id(registry, mcp, post):
    @registry.tool(approval=True, rehearse=True)
    def publish():
        fresh = type(post).objects.get()
        fresh.title = "Coffee"
        fresh.save()
        fresh.tags.add("brewing")

    return start(mcp, "publish")


def test_tags_are_seen_with_their_object(browser, become, call_id):
    address = url("approval_change", call_id)
    become("approve_call")
    page = browser.get(address, follow=True).text
    assert "taggit.view_post" in page and "brewing" not in page
    become("approve_call", "view_post")
    page = browser.get(address).text
    assert "brewing" in page and 'value="approve"' in page


@pytest.mark.parametrize("is_tagged", [False, True])
def test_it_waits_again_only_if_the_page_said_so(browser, mcp, post, call_id, is_tagged):
    type(post).objects.update(text="An edit that its history would copy.")
    if is_tagged:
        post.tags.add("brewing")
    address = url("approval_change", call_id)
    assert ("is stale" in browser.get(address).text) == is_tagged
    browser.post(address, {"decision": "approve", "version": 0})
    result = mcp.finish(call_id)
    assert not result.is_error and ("awaiting_approval" in text_of(result)) == is_tagged


def test_a_new_row_is_seen_under_simple_historys_admin(registry, mcp, browser, become, post):
    from simple_history.admin import SimpleHistoryAdmin

    class Posts(SimpleHistoryAdmin):
        def has_module_permission(self, request):
            return False  # The site's URLs were made without it.

    @registry.tool(approval=True, rehearse=True)
    def add():
        type(post).objects.create(title="Cocoa")

    address = url("approval_change", start(mcp, "add"))
    admin.site.register(type(post), Posts)
    try:
        become("approve_call")
        assert "Cocoa" not in browser.get(address, follow=True).text
        become("approve_call", "view_post")
        page = browser.get(address, follow=True).text
        assert "Cocoa" in page and 'value="approve"' in page
    finally:
        admin.site.unregister(type(post))


def test_a_new_tag_is_undone_with_its_link(registry, mcp, post):
    @registry.tool(undoable=True)
    def tag():
        post.tags.add("brewing")

    ToolSetting.objects.create(registry=registry.key, name="undo_call", enabled=True)
    mcp.user = Member.objects.make("writer", "undo_call", "change_post")
    mcp.call_tool("tag")
    assert "Deleted 1 tag" in text_of(mcp.call_tool("undo_call", id=ToolCall.objects.get().pk))
    assert not post.tags.through.tag_model().objects.exists()
