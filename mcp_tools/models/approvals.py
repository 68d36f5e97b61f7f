from django.utils.translation import gettext_lazy as _

from mcp_tools.models.stored import StoredCall


class Approval(StoredCall):
    """Gives the admin's Approvals page its place in the menu."""

    class Meta:
        proxy = True
        verbose_name = _("approval")
        verbose_name_plural = _("approvals")
        default_permissions = ()
