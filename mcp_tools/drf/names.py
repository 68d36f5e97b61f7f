"""What the tools of a whole API are called."""

from collections import Counter, defaultdict
from collections.abc import Collection

from django.apps import apps

from mcp_tools.drf.actions import Action
from mcp_tools.drf.discovery import words_of


def names_for(actions: list[Action], taken: Collection[str]) -> dict[Action, str]:
    """The shortest name that tells each apart. An action that nothing tells apart has none."""
    labels, methods = defaultdict(set), defaultdict(set)
    for action in actions:
        labels[action.basename, action.is_of_viewset].add(_app_label(action))
        methods[action.viewset, action.name].add(action.method)
    choices = {
        action: _choices(
            action,
            needs_label=len(labels[action.basename, action.is_of_viewset]) > 1,
            needs_method=len(methods[action.viewset, action.name]) > 1,
        )
        for action in actions
    }
    names: dict[Action, str] = {}
    used = set(taken)
    for rank in zip(*choices.values(), strict=True):  # Every action's first choice, and so on.
        wanted = {a: name for a, name in zip(choices, rank, strict=True) if a not in names}
        counts = Counter(wanted.values())
        names |= {a: name for a, name in wanted.items() if counts[name] == 1 and name not in used}
        used.update(names.values())
    for action, (*_, longest) in choices.items():  # Of two at one URL, Django serves the first.
        if action not in names and longest not in used:
            names[action] = longest
            used.add(longest)
    return names


def _choices(action: Action, needs_label: bool, needs_method: bool) -> list[str]:
    verb = action.name if action.is_of_viewset else action.method
    label = _app_label(action) if needs_label else ""
    url = words_of(action.route.template).removesuffix(f"_{verb}")
    variables = "_".join(["by", *action.route.variables]) if action.route.variables else ""
    method = action.method if needs_method else ""
    options = [(label, action.basename), (url,), (url, variables)]
    return ["_".join(filter(None, (verb, *parts, method))) for parts in options]


def _app_label(action: Action) -> str:
    model = getattr(action.setting("queryset"), "model", None)
    if model is not None:
        return str(model._meta.app_label)
    module = action.viewset.__module__
    app = apps.get_containing_app_config(module)
    return app.label if app else words_of(module.partition(".")[0])
