import json

import pytest
from django.contrib import admin
from django.contrib.sessions.models import Session

import mcp_tools
from mcp_tools import Registry
from mcp_tools.exceptions import DeclarationError
from mcp_tools.modeladmin import register_admin
from mcp_tools.models import ToolCall
from mcp_tools.testing import MCPError
from tests.modeladmin.library import middleware
from tests.modeladmin.library.admin import site
from tests.modeladmin.library.models import Author, Book, Key, Pass, Patron
from tests.site.desk.models import Member


def registered(site=site, **options):
    registry = Registry("other")
    register_admin(site, registry=registry, **options)
    return registry


def admin_tools_of(client):
    return client.tools().keys() - client.registry.built_ins.keys()


def test_writes_start_off_and_deletes_are_destructive(agent):
    registry = registered(models=["library.Shelf", Book], exclude=["view_*_book"])
    assert admin_tools_of(agent("boss", registry=registry)) == {
        "list_library_book",
        "list_library_shelf",
        "view_library_shelf",
    }
    for name in ("delete_library_book", "delete_selected_library_book"):
        assert registry.tools[name].annotations == {"destructiveHint": True}


def test_the_tools_page_puts_each_tool_under_its_models_app(client, registry, monkeypatch):
    monkeypatch.setattr(mcp_tools.registry, "tools", registry.tools)
    client.force_login(Member.objects.get(email="boss"))
    page = client.get("/admin/mcp_tools/toolsetting/", {"app": "Library"})
    assert "?app=Authentication+and+Authorization" in page.text and "admin:library" not in page.text
    names = {row.name for row in page.context["cl"].queryset}
    assert names == {name for name in registry.tools if "_library_" in name}


def test_a_permission_option_adds_to_the_admins(agent):
    registry = registered(options={"*": {"permission": "library.view_shelf"}})
    assert agent("clerk", registry=registry).tools() == {}
    assert agent("visitor", registry=registry).tools() == {}
    assert "list_library_book" in agent("reader", registry=registry).tools()


@pytest.mark.parametrize("permission", [False, "", "view_shelf"])
def test_a_permission_option_that_cannot_work_is_refused(permission):
    with pytest.raises(DeclarationError, match="permission"):
        _ = registered(options={"*": {"permission": permission}}).tools


def test_each_user_is_listed_only_their_own_tools(agent):
    assert admin_tools_of(agent("porter")) == {
        "add_library_book",
        "add_desk_library_book",
        "add_library_shelf",
    }
    assert not [name for name in agent("reader").tools() if name.startswith(("change", "lend"))]


def test_the_sites_middleware_can_refuse(agent):
    Member.objects.filter(email="boss").update(team="closed")
    assert agent("boss").tools() == {}
    with pytest.raises(MCPError):
        agent("boss").call_tool("list_library_book")


def test_registering_makes_no_query_and_listing_no_request_for_each_model(
    boss, django_assert_num_queries
):
    with django_assert_num_queries(0):
        assert len(registered().tools) > 40
    middleware.requests.clear()
    assert len(boss.tools()) > 40
    assert sorted(middleware.requests) == ["/admin/", "/admin/", "/desk/", "/desk/"]


def test_what_cannot_be_driven_is_left_out_with_a_reason():
    unrouted = admin.AdminSite(name="unrouted")
    unrouted.register(Author)
    registry = registered(unrouted)
    assert registry.tools == {} and "ROOT_URLCONF" in registry.left_out["AdminSite 'unrouted'"]
    registry = registered(models=[Author, Pass])
    assert registry.tools == {} and registry.left_out == {
        "admin:library.author": "The site has no admin for it.",
        "admin:library.pass": "It holds credentials.",
    }
    with pytest.raises(DeclarationError, match="models="):
        registered(Book)


def test_credentials_have_no_tools(registry):
    models = {name.rpartition("_")[2] for name in registry.tools}
    assert models == {"author", "book", "group", "loan", "newbook", "patron", "shelf"}


def test_no_hash_or_key_is_returned(boss):
    reader = Patron.objects.get(username="reader")
    key = Key.objects.create(user=reader).key
    Book.objects.update(pin="97531")
    said = json.dumps(
        [
            boss.value("list_library_patron"),
            boss.value("view_library_patron", id=reader.pk),
            boss.value("change_library_patron", id=reader.pk, first_name="Rita"),
            boss.value("view_desk_library_patron", id=reader.pk),
            boss.value("view_library_book", id=101),
            boss.failure("issue_keys_library_patron", ids=[reader.pk]),
            boss.value("delete_library_patron", id=reader.pk),
        ]
    )
    assert "Rita" in said and "closed to agents" in said
    assert not [secret for secret in (key, reader.password[-12:], "md5", "97531") if secret in said]


def test_no_credential_is_made_by_an_inline_or_an_action(boss):
    assert "Unknown argument" in boss.failure(
        "change_library_patron", id=103, auth_token=[{"key": "k"}]
    )
    boss.failure("issue_keys_library_patron", ids=[103])
    assert not Key.objects.exists() and not Session.objects.exists()


def test_a_change_keeps_the_password(boss):
    for name in ("change_library_patron", "change_desk_library_patron"):
        boss.value(name, id=103, username=name)
        assert Patron.objects.get(username=name).check_password("reader")


def test_a_masked_argument_is_masked_in_the_audit_log(boss):
    boss.value("change_library_book", id=101, pin="97531")
    assert ToolCall.objects.get().arguments == {"id": 101, "pin": "********"}
    assert Book.objects.get(pk=101).pin == "97531"


def test_choices_from_the_database_are_not_published(boss):
    assert "Ann" not in str(boss.tools()["add_library_shelf"].input_schema)
    assert "Ann Lee" in boss.failure("change_library_shelf", id="b", keeper="Ann")


def test_an_earlier_call_keeps_its_options():
    registry = registered(models=[Book], writes=True)
    register_admin(site, exclude=["*_library_key"], registry=registry)
    enabled = [registry.tools[f"add_library_{model}"].enabled for model in ("book", "shelf")]
    assert (enabled, registry.left_out) == ([True, False], {})


def test_a_site_wide_cache_never_serves_an_agents_page(boss, client, settings):
    cache = "django.middleware.cache."
    settings.MIDDLEWARE = [
        f"{cache}UpdateCacheMiddleware",
        *settings.MIDDLEWARE,
        f"{cache}FetchFromCacheMiddleware",
    ]
    assert boss.names() == boss.names()
    assert client.get("/admin/library/book/", headers={"host": "127.0.0.1"}).status_code == 302
