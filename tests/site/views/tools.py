from mcp_tools import Hint, tool
from mcp_tools.drf import register_model
from tests.site.desk.models import Note

register_model(Note, ["id", "text"], basename="shown_note")  # So that there is query_data.


@tool(annotations=Hint.READ_ONLY, ui="views/counter.html")
def count_from(start: int) -> dict:
    """Gives the next number."""
    return {"next": start + 1}
