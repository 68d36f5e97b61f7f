"""Where our tables may be, and the ways in which a site chooses its tenant."""

import json

import pytest

from tests.site.settings import MIDDLEWARE
from tests.support.http import SESSION, text_of
from tests.tenants import layouts
from tests.tenants.layouts import (
    CUSTOMERS,
    MEMOS,
    OURS,
    USERS,
    browser,
    by_type,
    client,
    command,
    failure,
    holders,
    in_tenant,
    prepared,
)

pytestmark = layouts.needs_postgres

WHY = "must be in the same schema as the users"
TOOLKIT = ["oauth2_provider"]
EVERYTHING = USERS + OURS


def test_tables_apart_from_the_users_are_refused_on_every_way_in(sites):
    with prepared(sites, layouts.INVALID) as site:
        server = site.serve()
        for tenant in ("north", "south", "public"):
            reply = client(server, tenant, token_of="north").start("write_memo", text="crossed")
            assert WHY in reply.refusal[2]
        staff = browser(server, "south")
        assert staff.get("/admin/").status_code == 200
        for page in ("accesstoken/add", "toolcall", "toolsetting", "approval", "overview"):
            assert WHY in staff.get(f"/admin/mcp_tools/{page}/").text
        assert WHY in staff.get("/apps/").text
        for action in (["serve", "--user=ann"], ["call", "write_memo", "--user=ann"], ["calls"]):
            assert WHY in failure(site, *in_tenant("south", *action))
        script = "from mcp_tools.testing import MCPClient; MCPClient().list_tools()"
        assert WHY in failure(site, "-m", "django", "shell", "-c", script)
        assert "mcp_tools.E020" in failure(site, "-m", "django", "check")
        assert holders(site, "crossed") == []


@pytest.mark.parametrize(
    ("shared", "own", "misplaced"),
    [
        (EVERYTHING + TOOLKIT, EVERYTHING + TOOLKIT, None),
        (USERS, [*USERS, "mcp_tools.apps.MCPToolsConfig", *TOOLKIT], None),
        (EVERYTHING + TOOLKIT, EVERYTHING, "oauth2_provider"),
        (EVERYTHING + TOOLKIT, OURS + TOOLKIT, "mcp_tools"),
    ],
)
def test_the_check_names_the_app_that_is_misplaced(sites, shared, own, misplaced):
    layout = {"SHARED_APPS": CUSTOMERS + shared, "TENANT_APPS": MEMOS + own}
    with sites(empty=True, **layouts.settings_for(layout, apps=TOOLKIT)) as site:
        done = sites.parent_of(site).complete(["-m", "django", "check"], env=site.env)
    if misplaced:
        assert f"the tables of {misplaced!r} {WHY}" in done.stderr
    else:
        assert done.returncode == 0, done.stderr


def test_one_type_of_tenant_with_users_but_not_our_tables_is_refused(sites):
    layout = by_type(public=CUSTOMERS + EVERYTHING, north=MEMOS + EVERYTHING, south=MEMOS + USERS)
    with sites(empty=True, **layouts.settings_for(layout)) as site:
        assert WHY in failure(site, "-m", "django", "check")


def test_types_of_tenant_may_differ_in_layout_and_a_task_worker_serves_them_all(sites):
    queue = ["django_tasks_db"]
    layout = by_type(public=CUSTOMERS + EVERYTHING + queue, north=MEMOS + EVERYTHING, south=MEMOS)
    backend = {"default": {"BACKEND": "django_tasks_db.DatabaseBackend"}}
    with prepared(sites, layout, apps=queue, TASKS=backend) as site:
        server = site.serve()
        assert client(server, "north", token_of="south").send("tools/list").status == 401
        assert client(server, "south", token_of="north").send("tools/list").status == 401
        calls = [("north", "own"), ("south", "shared"), ("south", "older")]
        ids = [
            json.loads(client(server, tenant).text("write_later", text=text))["call_id"]
            for tenant, text in calls
        ]
        site.sql(f"UPDATE mcp_tools_storedcall SET tenant = '' WHERE id = '{ids[2]}'")
        site.manage("db_worker", "--batch", "--no-startup-delay", "--no-reload")
        for (tenant, text), call_id in zip(calls, ids, strict=True):
            assert client(server, tenant).text("check_call", call_id=call_id) == tenant
            assert holders(site, text) == [tenant]


def test_a_tenant_that_is_chosen_by_user_has_that_users_calls(sites):
    middleware = [*MIDDLEWARE, "tests.tenants.customers.middleware.tenant_of_user"]
    with prepared(sites, layouts.SHARED, MIDDLEWARE=middleware) as site:
        site.sql("UPDATE auth_user SET first_name = 'north'")
        ann = client(site.serve(), "public", token_of="north")
        assert ann.text("write_memo", text="mine") == "north"
        session = ann.on(SESSION)
        stream = session.start("write_confirmed", text="asked")
        session.answer(next(stream))
        assert text_of(stream.final["result"]) == "north"
        call_id = json.loads(ann.text("write_approved", text="plan"))["call_id"]
        command(site, "north", "approve", call_id, "--user=bob")
        assert ann.text("check_call", call_id=call_id, wait=20) == "north"
        assert set(site.sql("SELECT tenant FROM mcp_tools_toolcall")) == {"north"}


def test_tenants_in_subfolders(sites):
    middleware = ["django_tenants.middleware.TenantSubfolderMiddleware", *MIDDLEWARE]
    with prepared(sites, layouts.OWN, MIDDLEWARE=middleware, TENANT_SUBFOLDER_PREFIX="at") as site:
        ann = client(site.serve(), "public", token_of="north")
        assert ann.but(path="/at/south.localhost/mcp").send("tools/list").status == 401
        ann.path = "/at/north.localhost/mcp"
        call_id = json.loads(ann.text("write_approved", text="plan"))["call_id"]
        command(site, "north", "approve", call_id, "--user=bob")
        assert ann.text("check_call", call_id=call_id, wait=20) == "north"
        command(site, "north", "call", "write_memo", '{"text": "typed"}', "--user=ann")
        assert holders(site, "typed") == ["north"]
