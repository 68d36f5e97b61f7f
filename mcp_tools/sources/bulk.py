"""What register_api() and register_admin() share: the rules for tools that are found in bulk."""

from collections.abc import Iterable, Mapping
from fnmatch import fnmatchcase
from typing import Any

from mcp_tools.declarations.tools import hints_in
from mcp_tools.exceptions import DeclarationError
from mcp_tools.secrets.policy import names_a_credential

_SAFEGUARDS = ("approval", "confirm", "permission", "rehearse", "throttle")


class Bulk:
    def __init__(
        self,
        writes: bool,
        exclude: Iterable[str],
        options: Mapping[str, Mapping[str, Any]] | None,
        valid_options: Iterable[str],
    ) -> None:
        self._writes, self._options = writes, options or {}
        self._exclude = [exclude] if isinstance(exclude, str) else list(exclude)
        valid = set(valid_options)
        for pattern, chosen in self._options.items():
            if unknown := chosen.keys() - valid:
                raise DeclarationError(
                    f"options[{pattern!r}]: there is no option {min(unknown)!r}. "
                    f"Choose from: {', '.join(sorted(valid))}."
                )

    def excludes(self, *names: str) -> bool:
        return any(fnmatchcase(name, pattern) for pattern in self._exclude for name in names)

    def options_for(
        self, name: str, hints: Mapping[str, Any], *own_names: str, aliases: Iterable[str] = ()
    ) -> dict[str, Any]:
        """The options of a tool that has these hints by nature. A later pattern wins.

        If one of the names of its code says credential, it is on only if an option says so.
        A pattern that matches only one of its `aliases` gives it only its safeguards.
        """
        options: dict[str, Any] = {"name": name}
        annotations = dict(hints)
        for pattern, chosen in self._options.items():
            if fnmatchcase(name, pattern):
                options |= chosen
                annotations |= hints_in(chosen.get("annotations", {}))
            elif any(fnmatchcase(alias, pattern) for alias in aliases):
                options = {key: chosen[key] for key in _SAFEGUARDS if chosen.get(key)} | options
                if chosen.get("enabled") is False:
                    options.setdefault("enabled", False)
        options["annotations"] = annotations
        is_on = self._writes or annotations.get("readOnlyHint") is True
        options.setdefault("enabled", is_on and not any(map(names_a_credential, own_names)))
        return options
