"""What someone who confirms or approves a call is shown, and holding the call to that.

A call is rehearsed twice, the second time with other keys and a later clock. What differs between
the two cannot be held. The real run must repeat everything else.
"""

import json
import time
from collections import Counter
from dataclasses import dataclass, field, replace
from functools import cached_property
from typing import Any, Self

from django.conf import settings
from django.db import connections
from django.utils.crypto import salted_hmac

from mcp_tools.changes import comparing, patterns
from mcp_tools.changes.data import Changes, RowChange, find_field, find_model, is_log
from mcp_tools.changes.patterns import Blank, Pattern, Run, text_of
from mcp_tools.database import watcher
from mcp_tools.exceptions import ToolError
from mcp_tools.models.audit import Action
from mcp_tools.protocol import JSON

MAX_ATTACHED = 100_000  # Characters of an attachment that an approver is shown.

_BESIDES_CHANGES = ("mail", "links", "varying", "began", "ended")


@dataclass(frozen=True)
class Rehearsal:
    """What a run did. Its values are exact, and no secret is masked."""

    changes: Changes
    mail: list[JSON] = field(default_factory=list)  # Each has `to`, `subject` and `body`.
    links: list[RowChange] = field(default_factory=list)  # The former members of what it linked.
    varying: dict[str, Pattern] = field(default_factory=dict)  # By the place of each such value.
    began: float = 0
    ended: float = 0

    @classmethod
    def of(cls, changes: Changes, messages: list[Any], began: float) -> Self:
        """As the run ends, before it is committed or discarded."""
        mail, ended = list(map(_as_data, messages)), time.time()
        return cls(changes, mail, comparing.links_before(changes["rows"]), {}, began, ended)

    @classmethod
    def load(cls, data: JSON) -> Self:
        changes = Changes(rows=data["rows"], unlisted=data["unlisted"], complete=data["complete"])
        return cls(changes, **{name: data[name] for name in _BESIDES_CHANGES if name in data})

    def dump(self) -> JSON:
        return {**self.changes, **{name: getattr(self, name) for name in _BESIDES_CHANGES}}

    def let_the_clock_move(self) -> None:
        """Before the second rehearsal. Few calls have anything that is worth the wait."""
        texts = map(text_of, self._written.values())
        if any(patterns.may_count_seconds(text, self._run) for text in texts):
            time.sleep(min(1, max(0, int(self.ended) + 1.001 - time.time())))

    def skip_its_keys(self) -> None:
        """In the second rehearsal's transaction. Only SQLite takes keys back at a rollback."""
        created = {(row["database"], row["model"]): row["pk"] for row in self._created}
        for number, ((alias, label), key) in enumerate(created.items(), 1):
            model: Any = find_model(label)
            for meta in (each._meta for each in (model, *model._meta.get_parent_list())):
                if connections[alias].vendor == "sqlite" and meta.auto_field and key.isdecimal():
                    with watcher.only(), connections[alias].cursor() as cursor:
                        table = meta.db_table
                        cursor.execute("DELETE FROM sqlite_sequence WHERE name = %s", [table])
                        row = [table, int(key) + number]
                        cursor.execute("INSERT INTO sqlite_sequence VALUES (%s, %s)", row)

    def beside(self, second: Self, earlier: "Rehearsal | None" = None) -> Self:
        """This one, knowing what varies. `earlier` is what was shown before, if it waits again."""
        varying = {}
        for place, value in self._written.items():
            other = second._written.get(place, value)
            if isinstance(value, str) == isinstance(other, str):
                was = earlier._written.get(place, value) if earlier else value
                then = (text_of(was), earlier._run) if earlier else None
                texts = text_of(value), text_of(other)
                made = patterns.pattern_of(*texts, self._run, second._run, then)
                if patterns.blanks_in(made):
                    varying[place] = made
        return replace(self, varying=varying)

    def allows(self, real: Self) -> bool:
        def is_as_shown(place: str) -> bool:
            shown, value = self._written[place], real._written[place]
            if isinstance(shown, str) != isinstance(value, str):
                return False
            if pattern := self.varying.get(place):
                return patterns.matches(pattern, text_of(value), real._run)
            return text_of(shown) == text_of(value)

        has_same_places = self._written.keys() == real._written.keys()
        return (
            has_same_places and self._found == real._found and all(map(is_as_shown, self._written))
        )

    @property
    def gist(self) -> str:
        """The same for two rehearsals that allow the same. It gives nothing away."""
        blanked = {place: patterns.essence(each) for place, each in self.varying.items()}
        text = json.dumps([self._found, self._written | blanked], sort_keys=True)
        return salted_hmac(__name__, text, algorithm="sha256").hexdigest()

    def blanks_of(self, row: RowChange, name: str) -> list[Blank]:
        """The parts of a field's new value that are not held."""
        return patterns.blanks_in(self.varying.get(f"{self._place_of(row)} {name}", []))

    def blanks_of_mail(self, index: int, name: str) -> list[Blank]:
        return patterns.blanks_in(self.varying.get(f"mail {index} {name}", []))

    def holds(self, row: RowChange, name: str) -> bool:
        """A log's new row only repeats another, with whatever else that has in it by then."""
        if row["action"] == Action.CREATED and is_log(find_model(row["model"])):
            return False
        column = find_field(row["model"], name)
        return column is None or not comparing.is_incidental(column)

    @cached_property
    def _written(self) -> JSON:
        """Each new value, by a place that is the same in every run."""
        values = {
            f"mail {index} {name}": value
            for index, message in enumerate(self.mail)
            for name, value in message.items()
        }
        for row in self.changes["rows"]:
            for change in (each for each in row["fields"] if self.holds(row, each["name"])):
                place = f"{self._place_of(row)} {change['name']}"
                if "new" in change:
                    values[place] = change["new"]
                elif "added" in change:
                    values[place] = self._in_order(row, change["name"], change["added"])
        return values

    @cached_property
    def _found(self) -> list[str]:
        """Which rows it wrote to, and what they had in them."""
        facts: list[Any] = [*self.changes["unlisted"], *self.links]
        for row in self.changes["rows"]:
            held = [each for each in row["fields"] if self.holds(row, each["name"])]
            if held or row["action"] != Action.UPDATED:
                old = {
                    e["name"]: [e.get("old"), sorted(e.get("removed", ()), key=str)] for e in held
                }
                facts.append([self._place_of(row), old])
        return sorted(map(text_of, facts))

    def _in_order(self, row: RowChange, name: str, keys: list[Any]) -> list[Any]:
        """Those of new rows come last, as they were made, since they may be random."""
        other = getattr(find_field(row["model"], name), "related_model", None)
        label = other._meta.concrete_model._meta.label if other else ""
        database = row["database"]
        return sorted(keys, key=lambda k: (self._numbers.get((database, label, str(k)), 0), str(k)))

    def _place_of(self, row: RowChange) -> str:
        is_new = row["action"] == Action.CREATED
        key = self._numbers[row["database"], row["model"], row["pk"]] if is_new else row["pk"]
        return f"{row['database']} {row['model']} {row['action']} {key}"

    @property
    def _created(self) -> list[RowChange]:
        return [row for row in self.changes["rows"] if row["action"] == Action.CREATED]

    @cached_property
    def _numbers(self) -> dict[tuple[str, str, str], int]:
        """A new row is known by its turn among those of its model."""
        numbers, counts = {}, Counter[str]()
        for row in self._created:
            counts[row["model"]] += 1
            numbers[row["database"], row["model"], row["pk"]] = counts[row["model"]]
        return numbers

    @cached_property
    def _run(self) -> Run:
        keys: dict[str, list[str]] = {}
        for row in self._created:
            keys.setdefault(row["pk"], []).append(self._place_of(row))
        return Run(self.began, self.ended, keys)


class Diverged(ToolError):
    """The call would no longer do what was shown. `expected` has its rows as they are now."""

    def __init__(self, expected: list[RowChange] | None = None) -> None:
        super().__init__(
            "The call would now make other changes than were shown, so it changed nothing. "
            "Call it again."
        )
        self.expected = expected or []


def _as_data(message: Any) -> JSON:
    versions = getattr(message, "alternatives", ())
    names = (
        each[0] if isinstance(each, tuple) else each.get_filename() for each in message.attachments
    )
    # A binary file may have the time in it, where no pattern can find it.
    contents = (each[1] for each in message.attachments if isinstance(each, tuple))
    texts = (each for each in contents if isinstance(each, str) and len(each) <= MAX_ATTACHED)
    headers = {name.lower(): value for name, value in message.extra_headers.items()}
    sender = str(headers.get("from", message.from_email))
    optional = {
        "from": "" if sender == settings.DEFAULT_FROM_EMAIL else sender,
        "reply_to": str(headers.get("reply-to", ", ".join(map(str, message.reply_to)))),
        "html": "\n".join(str(content) for content, _kind in versions),
        "attachments": [str(name or "") for name in names],
        "attached_text": "\n\n".join(texts),
    }
    return {
        "to": list(map(str, message.recipients())),
        "subject": str(message.subject),
        "body": str(message.body),
        **{name: value for name, value in optional.items() if value},
    }
