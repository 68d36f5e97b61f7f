"""The documented settings make django-simple-history and django-auditlog credit the caller."""

from tests.support.docs import block_of
from tests.support.http import SESSION, text_of

GRANT = """
from django.contrib.auth.models import Permission
from tests.site.desk.models import Member

rights = Permission.objects.filter(codename__in=["add_page", "view_page"])
Member.objects.get(email="clerk@example.com").user_permissions.add(*rights)
"""


def test_both_libraries_credit_the_caller(sites, entry):
    documented = {"INSTALLED_APPS": ["tests.site.history"], "MIDDLEWARE": []}
    exec(block_of("docs/middleware.md", "python", "auditlog"), documented)
    with sites(
        MORE_APPS=documented["INSTALLED_APPS"],
        MORE_MIDDLEWARE=documented["MIDDLEWARE"],
        SKIP_MIDDLEWARE=documented["MIDDLEWARE"],
    ) as site:
        site.create_tables()
        server = site.serve(entry=entry)
        server.client("boss").text("add_page", title="a")
        server.client("clerk").text("add_page_async", title="b")
        client = server.client("boss").on(SESSION)
        client.answer(next(asking := client.start("add_page_carefully", title="c")))
        assert text_of(asking.final["result"]) == "Done."
        site.manage("mcp", "call", "add_page", '{"title": "d"}', "--user", "clerk@example.com")
        for table, user, title in (
            ("history_historicalpage", "history_user_id", "title"),
            ("auditlog_logentry", "actor_id", "object_repr"),
        ):
            query = (
                f"SELECT email FROM {table} JOIN desk_member m ON m.id = {user} ORDER BY {title}"
            )
            assert site.sql(query) == ["boss@example.com", "clerk@example.com"] * 2


def test_an_approver_needs_no_right_to_the_history_tables(sites):
    with sites(MORE_APPS=["tests.site.history", "auditlog", "simple_history"]) as site:
        site.create_tables()
        site.manage("shell", "-v", "0", "-c", GRANT)
        asked = site.manage(
            "mcp", "call", "add_page_once_approved", '{"title": "a"}', "--user", "boss@example.com"
        )
        (call_id,) = site.sql("SELECT id FROM mcp_tools_storedcall")
        assert call_id in asked
        site.manage("mcp", "approve", call_id, "--user", "clerk@example.com")
        assert site.sql("SELECT title FROM history_historicalpage") == ["a"]
