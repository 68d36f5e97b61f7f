"""What the tests of batches on real servers put in them."""

import time

from django.contrib import admin

from mcp_tools import Context, tool
from mcp_tools.drf import register_model
from mcp_tools.modeladmin import register_admin
from tests.site.desk.models import Note, Project
from tests.site.desk.tools import is_open

admin.site.register([Note])
register_admin(models=[Note], writes=True)
register_model(Project, ["name"], actions=["partial_update"])


@tool
def pause(ctx: Context, gate: str) -> None:
    while not (is_open(gate) or ctx.cancelled):
        time.sleep(0.02)
