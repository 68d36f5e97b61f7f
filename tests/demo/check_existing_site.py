"""The commands of docs/existing-site.md, on the demo. test_docs.py runs this on its settings."""

import io
import re
import shlex

import pytest
from django.contrib.auth.models import Permission
from django.core.management import call_command

from mcp_tools.models import AccessToken
from tests.support.docs import blocks_of, code_in, table_under
from tests.support.http import InProcess

PAGE = "docs/existing-site.md"


def manage(command):
    call_command(*shlex.split(command), stdout=(printed := io.StringIO()))
    return printed.getvalue().strip()


@pytest.fixture(autouse=True)
def _quick_hashes(settings):
    settings.PASSWORD_HASHERS = ["django.contrib.auth.hashers.MD5PasswordHasher"]


def test_an_agent_first_reads_then_writes_with_approval_and_is_then_stopped(db, django_user_model):
    manage("prepare_demo")
    user = django_user_model.objects.create_user("assistant", is_staff=True)
    user.user_permissions.set(Permission.objects.filter(codename__endswith="_order"))
    commands = re.findall(r"manage\.py (.*)", "".join(blocks_of(PAGE, "console")))
    printed = [manage(command) for command in commands]
    reader, writer = [InProcess(token=each) for each in printed if re.fullmatch(r"mcp_\S+", each)]

    assert "Harbour Café" in reader.text("list_shop_order", search="harbour")
    assert "change_shop_order" not in reader.tools()
    assert "view_shop_order" not in writer.tools()
    assert "awaiting_approval" in writer.text("change_shop_order", id=1, status="paid")

    for _, command in table_under(PAGE, "If something goes wrong"):
        manage(*code_in(command))
    assert re.search(r"^change_shop_order +off", manage("mcp list"), re.M)
    assert not AccessToken.objects.filter(user=user, revoked_at=None).exists()
