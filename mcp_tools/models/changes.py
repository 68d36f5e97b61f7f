from django.db import models
from django.utils.translation import gettext_lazy as _

from mcp_tools.models.audit import ToolCall
from mcp_tools.models.sqlite import QueuedModel

MAX_SEARCH_TEXT = 300  # What MySQL's limit on an index leaves.


class Action(models.TextChoices):
    CREATED = "created", _("Created")
    UPDATED = "updated", _("Updated")
    DELETED = "deleted", _("Deleted")
    UNLISTED = "unlisted", _("Not listed")


class Change(QueuedModel):
    """One object that a call changed, or a count of rows that could not be listed.

    Its columns are masked and cut. If that lost anything, `sealed` has the exact key and fields.
    """

    call = models.ForeignKey(ToolCall, models.CASCADE, related_name="changes")
    action = models.CharField(_("action"), max_length=10, choices=Action)
    database = models.CharField(_("database"), max_length=200, blank=True)
    model = models.CharField(_("model"), max_length=255, blank=True)
    object_pk = models.CharField(_("primary key"), max_length=200, blank=True)
    name = models.CharField(_("name"), max_length=200, blank=True)
    keywords = models.TextField(_("keywords"), blank=True)
    search_text = models.CharField(max_length=MAX_SEARCH_TEXT, blank=True)
    fields = models.JSONField(_("fields"), default=list)
    count = models.PositiveBigIntegerField(_("rows"), null=True)
    is_exact = models.BooleanField(default=False, db_default=False)  # Whether nothing was lost.
    sealed = models.TextField(blank=True, default="", db_default="")

    class Meta:
        default_permissions = ()
        # With the text in it, a search by name reads the index and not the far larger table.
        indexes = [
            models.Index(
                fields=["object_pk", "model", "search_text"], name="mcp_tools_change_by_object"
            )
        ]

    def __str__(self) -> str:
        return f"{self.action} {self.model}:{self.object_pk}"
