import pytest
from django.core import checks
from django.db import connection

pytestmark = pytest.mark.skipif(connection.vendor != "sqlite", reason="is about SQLite")


@pytest.mark.parametrize(
    "mode, warns", [(None, True), ("deferred", True), ("IMMEDIATE", False), ("EXCLUSIVE", False)]
)
def test_deferred_transactions_are_pointed_out(monkeypatch, mode, warns):
    monkeypatch.setitem(connection.settings_dict, "NAME", "db.sqlite3")
    monkeypatch.setitem(connection.settings_dict, "OPTIONS", {"transaction_mode": mode})
    found = checks.run_checks(tags=["mcp_tools"], include_deployment_checks=True)
    hints = [each.hint for each in found if each.id == "mcp_tools.W017"]
    assert ['"transaction_mode": "IMMEDIATE"' in hint for hint in hints] == [True] * warns
