"""Undoing calls from the command line, as a member of staff would in the admin."""

import sys
from typing import Any

from django.core.exceptions import PermissionDenied
from django.core.management.base import CommandError
from django.http import Http404

from mcp_tools.builtin import history
from mcp_tools.changes import finding
from mcp_tools.changes.data import row_lines
from mcp_tools.changes.undo import MAX_CALLS, CannotUndo
from mcp_tools.changes.visibility import Viewer, describe_hidden, masked
from mcp_tools.exceptions import ToolError
from mcp_tools.management.base import Actions, find_user
from mcp_tools.management.calls import FILTERS, add_filters, chosen_calls, search_text
from mcp_tools.site.passes import SitePass
from mcp_tools.site.requests import SiteRequest, make_request
from mcp_tools.text import visible


class UndoActions(Actions):
    def add_parsers(self, parsers: Any) -> None:
        undo = self.add(parsers, "undo")
        undo.add_argument("ids", nargs="*", metavar="ID", help="As in 'mcp calls', after the #.")
        undo.add_argument("--user", required=True, help="The username of who undoes them.")
        add_filters(undo)
        undo.add_argument("--search", metavar="TEXT", help="As on the admin's Calls page.")
        undo.add_argument("--dry-run", action="store_true", help="Only show what it would do.")
        undo.add_argument(
            "--noinput", "--no-input", action="store_true", help="Do not ask after a filter."
        )

    def handle_undo(self, ids: list[str], user: str, **options: Any) -> None:
        """Put back what calls changed, newest first and all or nothing."""
        is_filtered = any(options[name] is not None for name in (*FILTERS, "search"))
        if bool(ids) == is_filtered:
            raise CommandError("Give either the ids of calls, or filters such as --since.")
        keys = list(map(_key, ids)) if ids else _matching(options)
        request = make_request(find_user(user), path="/")
        try:
            self._preview(request, keys)
            if options["dry_run"] or (is_filtered and not (options["noinput"] or _agrees())):
                self.stdout.write("Nothing was undone.")
                return
            call = history.perform(request, keys, "manage.py", is_in_site=False)
        except (ToolError, PermissionDenied, Http404) as refusal:
            raise CommandError(str(refusal)) from None
        done = f"Undone, as call #{call.pk}." if call.pk else "Undone."
        self.stdout.write(f"{done} Mail and other effects outside the database stay.")

    def _preview(self, request: Any, keys: list[int]) -> None:
        def describe(site_pass: SitePass[Any]) -> list[str]:
            undo = history.preview(viewer := Viewer(site_pass.request), keys)
            if undo.problems:
                raise CannotUndo(undo.problems)
            (seen,) = viewer.see(undo.changes, rehearsed=True)
            lines = row_lines(masked(seen.rows, undo.changes))
            heading = f"To undo: {', '.join(map(str, undo.calls))}"
            return [*undo.skipped, visible(heading), *lines, describe_hidden(seen)]

        (own := SiteRequest(request)).sign_in(request.user, None)
        self.stdout.write("\n".join(filter(None, SitePass(own, describe).run())))


def _key(text: str) -> int:
    if (key := finding.call_key(text)) is None:
        raise CommandError(f"{text!r} is no call's id. See 'manage.py mcp calls'.")
    return key


def _matching(options: dict[str, Any]) -> list[int]:
    calls = chosen_calls(options).filter(finding.changed_something())
    if options["search"] is not None:
        if not (text := search_text([options["search"]], as_phrases=False)):
            raise CommandError("--search is empty.")
        calls = finding.search(calls, text, in_arguments=bool(options["tool"]))
    if keys := list(calls.values_list("pk", flat=True)[: MAX_CALLS + 1]):
        return keys
    raise CommandError("No such call has changed anything.")


def _agrees() -> bool:
    print("Undo these? [y/N]", end=" ", file=sys.stderr, flush=True)
    try:
        return input().strip().lower() in ("y", "yes")
    except EOFError:
        raise CommandError("Nothing was undone. To undo with no question, add --noinput.") from None
