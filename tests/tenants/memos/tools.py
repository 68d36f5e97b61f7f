import time
from pathlib import Path

from django.conf import settings
from django.core.files.base import ContentFile
from django.core.files.uploadedfile import UploadedFile
from django.db import connection

from mcp_tools import Context, Hint, registry, resource, tool
from tests.tenants.memos.models import Memo


@tool
def write_memo(text: str) -> str:
    Memo.objects.create(text=text)
    return connection.schema_name


@tool
async def write_async(text: str) -> str:
    await Memo.objects.acreate(text=text)
    registry.resource_updated(f"memos://{text}")
    return "done"


@tool(confirm=True)
def write_confirmed(text: str) -> str:
    return write_memo(text)


@tool(approval=True)
def write_approved(text: str) -> str:
    return write_memo(text)


@tool(background=True)
def write_later(ctx: Context, text: str, gate: str = "") -> str:
    return write_slowly(ctx, text, gate) if gate else write_memo(text)


@tool
def write_slowly(ctx: Context, text: str, gate: str) -> str:
    Memo.objects.create(text=text)
    ctx.progress(1)
    Path(settings.FOLDER, f"{gate}.reached").touch()
    while not (ctx.cancelled or Path(settings.FOLDER, f"{gate}.open").exists()):
        time.sleep(0.02)
    return connection.schema_name


@tool
def close_account(ctx: Context) -> str:
    type(ctx.user).objects.filter(pk=ctx.user.pk).update(is_active=False)
    time.sleep(1.1)  # A call that takes so long is checked again, from a second connection too.
    return connection.schema_name


@tool(annotations=Hint.READ_ONLY, throttle="1/day")
def read_rarely() -> str:
    return connection.schema_name


@tool(annotations=Hint.READ_ONLY)
def export_memos():
    return ContentFile(connection.schema_name.encode(), "memos.txt")


@tool(background=True)
def import_memo(ctx: Context, memo: UploadedFile, gate: str) -> str:
    return write_slowly(ctx, memo.read().decode(), gate)


@resource("memos://{text}")
def count_memos(text: str) -> int:
    return Memo.objects.filter(text=text).count()
