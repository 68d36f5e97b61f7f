from django import template
from django.utils.safestring import SafeString, mark_safe

from mcp_tools.declarations.ui import OWN_TEMPLATES, own_templates

register = template.Library()


@register.simple_tag
def mcp_script() -> SafeString:
    """The script that talks to the host. It is inline, as a view may load nothing by default."""
    script = own_templates().get_template(f"{OWN_TEMPLATES}host.js").render()
    return mark_safe(f"<script>\n{script}</script>")
