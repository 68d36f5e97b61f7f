"""Wagtail, opened with register_ninja() alone. Run by `make test-sites`."""

import base64
import io
import json
from itertools import chain
from types import SimpleNamespace

import pytest
from django.apps import apps
from django.contrib.auth.models import Group, User
from django.core import checks, mail
from django.core.files.base import ContentFile
from django.core.files.images import ImageFile
from django.test import Client
from PIL import Image as Picture
from wagtail.contrib.redirects.models import Redirect
from wagtail.documents.models import Document
from wagtail.images.models import Image
from wagtail.models import APIToken, Page, PageLogEntry, PageViewRestriction, Site

from mcp_tools import Registry, registry
from mcp_tools.models import AccessToken
from mcp_tools.ninja import register_ninja
from tests.sites.cms.models import Article, Feed
from tests.sites.cms.tools import allow_agents, token_for
from tests.support.http import InProcess, Routed, text_of


@pytest.fixture(scope="session")
def users(django_db_setup, django_db_blocker):
    """None but the owner is staff. Wagtail's migrations make the groups, and a home page."""
    with django_db_blocker.unblock():
        found = SimpleNamespace()
        groups = {"moderator": ["Moderators"], "editor": ["Editors"], "member": [], "owner": []}
        for name, names in groups.items():
            make = User.objects.create_superuser if name == "owner" else User.objects.create_user
            user = make(name, f"{name}@example.com", "password")
            user.groups.set(Group.objects.filter(name__in=names))
            allow_agents(user)
            setattr(found, name, user)
        yield found


def connect(user, way=InProcess, **limits):
    return way(token=AccessToken.objects.issue(user, "test", **limits)[1])


def draft(client, title, **fields):
    meta = {"type": "cms.Article", "parent_id": Site.objects.get().root_page_id}
    return client.call("create_page", data={"meta": meta, "title": title, **fields})


def value(result):
    assert not result.get("isError"), text_of(result)
    return json.loads(text_of(result))


def png():
    Picture.new("RGB", (16, 16)).save(data := io.BytesIO(), "PNG")
    return data.getvalue()


def test_every_operation_is_offered_to_those_with_a_token(users):
    from wagtail.api.v3.urls import api

    assert checks.run_checks(tags=["mcp_tools"]) == []
    operations = sum(map(len, api.get_openapi_schema()["paths"].values()))
    assert len(registry.tools) == operations == 72
    assert registry.tools.keys() <= connect(users.editor).tools().keys()
    assert not registry.tools.keys() & connect(User.objects.create_user("new")).tools().keys()
    register_ninja(api, registry=(plain := Registry("plain")))
    assert plain.tools == {} and "headers=" in str(plain.left_out)


@pytest.mark.parametrize("way", [InProcess, Routed])
def test_a_page_is_drafted_edited_and_published(users, way):
    client, title = connect(users.moderator, way), f"News by {way.__name__}"
    id = value(draft(client, title, body=[{"type": "heading", "value": "First"}]))["id"]
    page = Article.objects.get(pk=id)
    assert (page.live, page.owner, page.body[0].value) == (False, users.moderator, "First")

    intro = {"format": "db_markdown", "content": "Now **bold**"}
    data = {"meta": {"type": "cms.Article"}, "intro": intro}
    value(client.call("update_page", page_id=id, data=data))
    page.refresh_from_db()
    assert not page.live and "<b>bold</b>" in page.get_latest_revision_as_object().intro

    assert value(client.call("publish", page_id=id, only=["title"])) == {"title": title}
    page.refresh_from_db()
    assert page.live and "<b>bold</b>" in page.intro and page.body[0].value == "First"
    logged = set(PageLogEntry.objects.filter(page_id=id).values_list("action", "user"))
    assert logged >= {(f"wagtail.{x}", users.moderator.pk) for x in ("create", "edit", "publish")}


def test_those_who_may_not_are_refused(users):
    editor, member = connect(users.editor), connect(users.member)
    id = value(draft(editor, "Not yet"))["id"]
    before = tables()
    change = {"meta": {"type": "cms.Article"}, "title": "Changed"}
    for refused in (
        editor.call("publish", page_id=id),
        draft(member, "Uninvited"),
        member.call("update_page", page_id=id, data=change),
        member.call("publish", page_id=id),
    ):
        assert refused["isError"] and text_of(refused) == "Permission denied"
    # Wagtail itself would drop a field of another type of page.
    assert "venue" in text_of(draft(editor, "Mixed", venue="Hall"))
    assert tables() == before and not Page.objects.get(pk=id).live


def test_an_image_is_uploaded_and_a_list_equals_the_apis(users):
    client, file = connect(users.editor), {"name": "dot.png", "content": base64.b64encode(png())}
    file["content"] = file["content"].decode()
    image = Image.objects.get(pk=value(client.call("create_image", file=file, title="Dot"))["id"])
    assert (image.width, image.uploaded_by_user) == (16, users.editor)
    headers = {"Authorization": f"Bearer {token_for(users.editor)}"}
    expected = Client().get("/api/v3/images/", {"limit": 5}, headers=headers).json()
    assert value(client.call("list_images", limit=5)) == expected and expected["items"]


def tables():
    """Every row, but for bookkeeping: our own log, renditions, and a token's last use."""
    return {
        model._meta.label: [
            {name: str(each) for name, each in row.items() if name != "last_used_at"}
            for row in model._base_manager.order_by("pk").values()
        ]
        for model in apps.get_models(include_auto_created=True)
        if model._meta.managed
        and model._meta.app_label != "mcp_tools"
        and model._meta.label != "wagtailimages.Rendition"
        and not model._meta.model_name.startswith("sqlitefts")
    }


@pytest.fixture(scope="session")
def seeded(users):
    """A value for every argument that a read needs, and the secrets that lie near those rows."""
    picture = Image.objects.create(title="Seed", file=ImageFile(io.BytesIO(png()), "seed.png"))
    page = Site.objects.get().root_page.add_child(instance=Article(title="Seed", picture=picture))
    revision = page.save_revision(user=users.editor)
    page.get_workflow().start(page, users.editor)
    locked = page.add_child(instance=Article(title="Locked"))
    PageViewRestriction.objects.create(
        page=locked, restriction_type="password", password="seeded-page-password"
    )
    feed = Feed.objects.create(name="Wire", api_key="seeded-feed-key-0123456789")
    document = Document.objects.create(title="Seed", file=ContentFile(b"Text", "seed.txt"))
    arguments = {
        "page_id": page.pk,
        "revision_id": revision.pk,
        "type_name": "cms.Article",
        "site_id": Site.objects.get().pk,
        "redirect_id": Redirect.add_redirect("/old", page).pk,
        "locale_id": page.locale_id,
        "type": "cms.Feed",
        "pk": feed.pk,
        "document_id": document.pk,
        "image_id": picture.pk,
    }
    further = {
        "find_page": {"id": page.pk},
        "find_redirect": {"html_path": "/old"},
        "get_snippet_revision": {"revision_id": feed.save_revision(user=users.owner).pk},
    }
    secrets = ["seeded-", *map(token_for, User.objects.all())]
    secrets += APIToken.objects.values_list("key_hash", flat=True)
    secrets += User.objects.values_list("password", flat=True)
    return arguments, further, secrets


@pytest.mark.parametrize("role", ["owner", "moderator", "member"])
def test_a_read_only_token_changes_nothing_and_gets_no_secret(users, seeded, role):
    (arguments, further, secrets), user = seeded, getattr(users, role)
    client = connect(user, read_only=True)
    reads = {name: tool for name, tool in client.tools().items() if name in registry.tools}
    assert reads.keys() == {name for name, tool in registry.tools.items() if tool.read_only}
    APIToken.objects.update(last_used_at=None)
    before, mail.outbox, results = tables(), [], {}
    for name, tool in reads.items():
        needed = {each: arguments[each] for each in tool["inputSchema"].get("required", ())}
        results[name] = client.call(name, **needed | further.get(name, {}))
    assert tables() == before and mail.outbox == []
    assert APIToken.objects.get(user=user).last_used_at
    log = [list(model.objects.values()) for model in apps.get_app_config("mcp_tools").get_models()]
    for text in map(str, [*results.items(), *chain(*log)]):
        assert [each for each in secrets if each in text] == [], text
    assert "Nothing was kept" not in str(results) and "internal error" not in str(results)
    if role == "owner":  # Or the crawl would prove little.
        assert {name: text_of(each) for name, each in results.items() if each.get("isError")} == {}
        assert value(results["get_snippet"])["api_key"] and len(results) == 27
        assert value(results["get_page"])["thumbnail"]["width"] == 8
