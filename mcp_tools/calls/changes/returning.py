"""On PostgreSQL, having an UPDATE of one row return it as it was and as it is.

That spares a query before the statement and another after it. It is the most common write by far.
"""

from typing import Any

from mcp_tools.calls.changes.containment import contained
from mcp_tools.calls.changes.internals import Sql, Statement
from mcp_tools.calls.changes.tables import Table

# A trigger may change the row again after RETURNING has seen it. Views, rules, row security and
# child tables each have rules of their own for what may be locked and returned.
_IS_PLAIN = """
SELECT relkind = 'r' AND NOT (relhasrules OR relrowsecurity OR relhassubclass)
    AND NOT EXISTS (SELECT FROM pg_trigger WHERE tgrelid = pg_class.oid AND NOT tgisinternal)
FROM pg_class WHERE oid = %s::regclass
"""


def with_both_states(statement: Statement, table: Table) -> Sql | None:
    """The same UPDATE, which returns the old columns and then the new. None if it cannot."""
    connection = statement.connection
    if connection.vendor != "postgresql" or not statement.is_for_one_row:
        return None
    update, where, *subqueries = statement.sql.split(" WHERE ")
    if subqueries or " RETURNING " in where or not _is_plain(table, connection):
        return None
    columns, name = table.columns(connection), connection.ops.quote_name(table.model._meta.db_table)
    # The lock makes it wait for a concurrent write, and then see what that write left.
    old = f"SELECT {columns.sql} FROM {name} WHERE {where} FOR NO KEY UPDATE"
    # No unqualified column in the statement can be taken for one of these.
    old_names = ", ".join([f"mcp_old_{index}" for index in range(len(table.fields))])
    sql = (
        f"{update} FROM ({old}) AS mcp_old ({old_names}) WHERE {where} "
        f"RETURNING {old_names}, {columns.sql}"
    )
    split = update.replace("%%", "").count("%s")
    assigned, matched = statement.params[:split], statement.params[split:]
    params = [*assigned, *columns.params, *matched, *matched, *columns.params]
    return sql, params


def _is_plain(table: Table, connection: Any) -> bool:
    is_plain = table.can_return.get(connection.alias)
    if is_plain is None:
        with contained(connection), connection.connection.cursor() as cursor:
            cursor.execute(_IS_PLAIN, [connection.ops.quote_name(table.model._meta.db_table)])
            is_plain = table.can_return[connection.alias] = bool(cursor.fetchone()[0])
    return is_plain
