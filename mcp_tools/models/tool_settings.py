from django.core.validators import RegexValidator
from django.db import models
from django.utils.translation import gettext_lazy as _

from mcp_tools.conf import RATE_PATTERN
from mcp_tools.declarations.registry import DEFAULT_KEY, MAX_KEY_LENGTH
from mcp_tools.declarations.tools import MAX_NAME_LENGTH
from mcp_tools.models.base import BaseModel

# Each hint's column, and its name in the protocol.
HINTS = {
    "read_only": "readOnlyHint",
    "destructive": "destructiveHint",
    "idempotent": "idempotentHint",
    "open_world": "openWorldHint",
}
# The value of each column that leaves the decision to the code.
INHERITED = {
    **dict.fromkeys(["enabled", "pinned", *HINTS]),
    **dict.fromkeys(["title", "guidance", "throttle"], ""),
    "confirm": False,
    "approval": False,
}
IS_INHERITED = models.Q(**INHERITED)
CALL_RULES = ("confirm", "approval", "throttle")  # Which a relay leaves to the call it leads to.


def qualified(registry: str, name: str) -> str:
    """A tool's name among those of all registries."""
    return name if registry == DEFAULT_KEY else f"{registry}:{name}"


class ToolSetting(BaseModel):
    """What staff decided about a tool. It holds overrides only, never a copy of the code."""

    registry = models.CharField(_("server"), max_length=MAX_KEY_LENGTH, default=DEFAULT_KEY)
    name = models.CharField(_("name"), max_length=MAX_NAME_LENGTH)
    enabled = models.BooleanField(_("enabled"), null=True, blank=True)
    pinned = models.BooleanField(
        _("pinned"),
        null=True,
        blank=True,
        help_text=_("Where agents search for tools, list this one all the same."),
    )
    read_only = models.BooleanField(_("read-only"), null=True, blank=True)
    destructive = models.BooleanField(_("destructive"), null=True, blank=True)
    idempotent = models.BooleanField(_("idempotent"), null=True, blank=True)
    open_world = models.BooleanField(_("open world"), null=True, blank=True)
    title = models.CharField(
        _("title"), max_length=200, blank=True, help_text=_("What people see in their client.")
    )
    guidance = models.TextField(
        _("guidance"), blank=True, help_text=_("Added to the description that the model reads.")
    )
    confirm = models.BooleanField(
        _("require confirmation"),
        default=False,
        help_text=_("Ask the user before each call. Clients that cannot ask cannot use the tool."),
    )
    approval = models.BooleanField(
        _("require approval"),
        default=False,
        db_default=False,
        help_text=_("Each call waits until someone else approves it."),
    )
    throttle = models.CharField(
        _("rate limit"),
        max_length=20,
        blank=True,
        validators=[RegexValidator(RATE_PATTERN, _("Enter a rate such as 10/min or 500/day."))],
        help_text=_("For each user, such as 10/min or 500/day."),
    )

    class Meta:
        verbose_name = _("tool")
        verbose_name_plural = _("tools")
        ordering = ["name", "registry"]
        default_permissions = ("change", "delete", "view")
        permissions = [("try_tool", "Can try tools in the admin")]
        constraints = [
            models.UniqueConstraint(fields=["registry", "name"], name="mcp_tools_one_setting")
        ]

    def __str__(self) -> str:
        return qualified(self.registry, self.name)
