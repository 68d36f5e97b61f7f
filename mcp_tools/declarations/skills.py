"""Skills: each app's skills/<name>/SKILL.md and the files beside it, served as resources.

The files are read once, when skills are first needed, so what is served matches its digest.
A skill with a fault is not served at all, as the fault may be in the line that limits its readers.
"""

import base64
import hashlib
import json
import mimetypes
import re
from collections.abc import Iterator, Mapping
from contextlib import suppress
from dataclasses import dataclass, field
from difflib import get_close_matches
from fnmatch import fnmatchcase
from functools import cache, cached_property
from pathlib import Path
from typing import Any, NamedTuple
from urllib.parse import quote, unquote

from django.apps import AppConfig
from django.core.signals import setting_changed
from django.dispatch import receiver
from django.utils.autoreload import BaseReloader, autoreload_started

from mcp_tools.declarations.functions import Function
from mcp_tools.declarations.permissions import Permission
from mcp_tools.declarations.registry import DEFAULT_KEY, Registry, searched_apps
from mcp_tools.declarations.resources import Resource
from mcp_tools.declarations.tools import Hint, Tool
from mcp_tools.protocol import JSON

EXTENSION = "io.modelcontextprotocol/skills"
MAIN = "SKILL.md"
# The specification's limits.
MAX_NAME, MAX_DESCRIPTION, MAX_FILES, MAX_SIZE = 64, 1_024, 512, 16 * 2**20
# What editors, Python and operating systems leave in a folder.
STRAY = (".*", "*~", "~$*", "#*#", "*.bak", "*.orig", "*.swp", "*.tmp", "*.pyc", "__pycache__")
STRAY_NAMES = ("__macosx", "desktop.ini", "thumbs.db")
OPTIONS = ("permission", "registry")  # Ours, under `metadata`.

_FRONT_MATTER = re.compile(r"---[ \t]*\n(.*?)^---[ \t]*$(.*)", re.DOTALL | re.MULTILINE)


@dataclass(frozen=True, eq=False, kw_only=True)
class Skill(Tool):
    """It is a Tool so that it has a tool's switch and gate. Clients never list or call it so."""

    handler: Function
    registry_key: str
    front_matter: JSON
    contents: Mapping[str, bytes] = field(repr=False)  # By path, in order.

    @property
    def root(self) -> str:
        return f"skill://{self.front_matter['name']}"

    @cached_property
    def files(self) -> dict[str, "SkillFile"]:
        """By path."""
        return {path: self._file(path) for path in self.contents}

    def _file(self, path: str) -> "SkillFile":
        is_main = path == MAIN
        return SkillFile(
            handler=self.handler,
            name=self.front_matter["name"] if is_main else quote(path.rpartition("/")[2]),
            description=self.description if is_main else "",
            uri=f"{self.root}/{quote(path)}",
            mime_type=_media_type(path),
            skill=self,
            content=self.contents[path],
        )

    def definition(self) -> JSON:
        return {
            "uri": self.files[MAIN].uri,
            "frontmatter": self.front_matter,
            "resources": [file.fingerprint for file in self.files.values()],
        }

    def children(self, folder: str) -> list[JSON]:
        """What is directly in one of its folders, or nothing if there is no such folder."""
        prefix, found = f"{folder}/" if folder else "", {}
        for path, file in self.files.items():
            if path.startswith(prefix):
                name, is_deeper, _ = path.removeprefix(prefix).partition("/")
                uri = f"{self.root}/{quote(prefix + name)}"
                directory = {"uri": uri, "name": quote(name), "mimeType": "inode/directory"}
                found[name] = directory if is_deeper else file.definition()
        return list(found.values())


@dataclass(frozen=True, eq=False, kw_only=True)
class SkillFile(Resource):
    skill: Skill = field(repr=False)
    content: bytes = field(repr=False)

    @cached_property
    def fingerprint(self) -> JSON:
        digest = hashlib.sha256(self.content).hexdigest()
        return {"uri": self.uri, "digest": f"sha256:{digest}", "size": len(self.content)}

    def result(self, value: Any, uri: str) -> JSON:
        """Either form gives the client the very bytes that the digest covers."""
        if b"\0" not in self.content:
            with suppress(UnicodeDecodeError):
                return self._holding(uri, "text/plain", text=self.content.decode())
        blob = base64.b64encode(self.content).decode()
        return self._holding(uri, "application/octet-stream", blob=blob)

    def _holding(self, uri: str, kind: str, **content: str) -> JSON:
        return {"contents": [{"uri": uri, "mimeType": self.mime_type or kind, **content}]}


def _media_type(path: str) -> str:
    if path.lower().endswith(".md"):  # Which older Pythons do not know.
        return "text/markdown"
    kind, compression = mimetypes.guess_type(path)
    return "" if compression else kind or ""


def skills_of(registry: Registry) -> dict[str, Skill]:
    """By the name of each one's switch."""
    return {each.name: each for each in discover().skills if each.registry_key == registry.key}


def locate(registry: Registry, uri: str) -> tuple[Skill, str] | None:
    """The skill that a URI is under, and the path within it."""
    if not uri.startswith("skill://"):
        return None
    name, _, path = uri.removeprefix("skill://").partition("/")
    skill = skills_of(registry).get(f"skills/{name}")
    return (skill, unquote(path)) if skill else None


# Finding and reading them


class Found(NamedTuple):
    skills: list[Skill]
    faults: dict[Path, str]  # What to fix, for each that is left out.


@cache
def discover() -> Found:
    skills: dict[tuple[str, str], Skill] = {}
    faults: dict[Path, str] = {}
    for app in searched_apps():
        for path in _main_files(Path(app.path, "skills")):
            try:
                skill = _read(app, path)
                first = skills.setdefault((skill.registry_key, skill.name), skill)
                if first is not skill:
                    raise ValueError(f"Rename it, as {first.handler.location} has the same name.")
            except (OSError, ValueError) as error:
                faults[path] = str(error)
    return Found(sorted(skills.values(), key=lambda skill: skill.name), faults)


@receiver(setting_changed)
def _forget(*, setting: str, **kwargs: Any) -> None:
    if setting in ("INSTALLED_APPS", "MCP_TOOLS"):
        discover.cache_clear()


@receiver(autoreload_started)
def _watch(sender: BaseReloader, **kwargs: Any) -> None:
    for app in searched_apps():
        for path in _main_files(Path(app.path, "skills")):
            sender.watch_dir(path.parent, "**/*")


def _entries(folder: Path) -> list[Path]:
    def is_stray(name: str) -> bool:
        return name in STRAY_NAMES or any(fnmatchcase(name, pattern) for pattern in STRAY)

    return sorted(path for path in folder.iterdir() if not is_stray(path.name.lower()))


def _main_files(folder: Path, depth: int = 0) -> Iterator[Path]:
    """Each that is meant for a SKILL.md. A folder with none may be a Python package of the app."""
    try:
        entries = _entries(folder)
    except OSError:
        return
    meant = [path for path in entries if path.name.lower() in ("skill.md", "skill.md.txt")]
    yield from meant[:1]
    if depth == 0 or (depth < 3 and not meant):
        for path in entries:
            yield from _main_files(path, depth + 1)


def _read(app: AppConfig, main: Path) -> Skill:
    """Raises ValueError, which says what to fix."""
    folder = main.parent
    if main.name != MAIN:
        raise ValueError(f"Rename the file to {MAIN}.")
    if folder.parent != Path(app.path, "skills"):
        raise ValueError(f"Move it, so that the file is the app's skills/<name>/{MAIN}.")
    try:
        text = main.read_text(encoding="utf-8-sig")
    except UnicodeDecodeError:
        raise ValueError("Save the file as UTF-8.") from None
    if not (parts := _FRONT_MATTER.fullmatch(text.lstrip())):
        raise ValueError("Begin the file with its name and description, between two lines of ---.")
    front_matter = _parse(parts[1])
    _check_identity(front_matter, folder.name)
    options = _options(front_matter)
    # A client parses it too, and may not pass over a byte order mark or blank lines as we do.
    contents = {MAIN: f"---\n{parts[1]}---{parts[2]}".encode(), **_other_files(main)}
    handler = Function(lambda: None)  # It has no code to run.
    handler.location = f"{app.name}.skills.{folder.name}"
    return Skill(
        handler=handler,
        name=f"skills/{folder.name}",
        description=front_matter["description"],
        permission=Permission(options.get("permission", "").replace(",", " ").split()).rules,
        annotations=Hint.READ_ONLY,
        registry_key=options.get("registry", DEFAULT_KEY),
        front_matter=front_matter,
        contents=contents,
    )


def _parse(text: str) -> JSON:
    import yaml  # Only a project that has a skill pays for it.

    def plain(node: yaml.Node) -> Any:
        """A client compares its own reading with ours, so refuse what parsers disagree about."""
        line = f"Line {node.start_mark.line + 2}"
        if isinstance(node, yaml.SequenceNode):
            return [plain(each) for each in node.value]
        if isinstance(node, yaml.MappingNode):
            keys = [str(key.value) for key, _ in node.value]
            if twice := [key for key in keys if keys.count(key) > 1]:
                raise ValueError(f"{twice[0]!r} is there twice. Keep one.")
            return {str(key.value): plain(value) for key, value in node.value}
        kind = node.tag.rpartition(":")[2]
        if kind == "null":
            return None
        if not getattr(node, "style", None):  # It has no quotes.
            with suppress(ValueError):
                word = node.value.lower() if kind == "bool" else node.value
                return json.loads(word, parse_constant=str)
        if kind != "str":
            raise ValueError(f"{line}: put {node.value} in quotes, as clients read it differently.")
        # Unlike PyYAML, clients join a pair of \u escapes into one character.
        return node.value.encode("utf-16", "surrogatepass").decode("utf-16")

    try:
        root = yaml.compose(text, yaml.SafeLoader)
    except yaml.YAMLError as error:
        mark, problem = getattr(error, "problem_mark", None), getattr(error, "problem", error)
        raise ValueError(
            f"{f'Line {mark.line + 2}' if mark else 'The front matter'} is not valid YAML: "
            f"{problem}. Indent with spaces, and put text that has a colon in quotes."
        ) from None
    try:
        return dict(plain(root)) if isinstance(root, yaml.MappingNode) else {}
    except RecursionError:
        raise ValueError("Remove the alias that refers to itself.") from None


def _check_identity(front_matter: JSON, folder: str) -> None:
    if len(folder) > MAX_NAME or not re.fullmatch(r"[a-z0-9]+(-[a-z0-9]+)*", folder):
        raise ValueError(
            f"Name the folder with at most {MAX_NAME} lower-case letters, digits and single "
            "hyphens, as in monthly-report."
        )
    if front_matter.get("name") != folder:
        raise ValueError(f'Give it the name of its folder, with the line name: "{folder}"')
    description = front_matter.get("description")
    if not (isinstance(description, str) and description.strip()):
        raise ValueError("Give it a description, which says what it does and when to use it.")
    if len(description) > MAX_DESCRIPTION:
        raise ValueError(f"Shorten the description to {MAX_DESCRIPTION:,} characters.")


def _options(front_matter: JSON) -> dict[str, str]:
    """One that is misplaced or misspelt would leave the skill open to everyone."""
    metadata = front_matter.get("metadata") or {}
    if not isinstance(metadata, dict):
        raise ValueError("Under metadata, write lines such as 'permission: shop.view_order'.")
    others = [each for name, each in front_matter.items() if name != "metadata"]
    nested = [key for each in others if isinstance(each, dict) for key in each]
    for key in [*front_matter, *nested, *sorted(metadata.keys() - set(OPTIONS))]:
        if meant := get_close_matches(key.lower(), OPTIONS, cutoff=0.85):
            raise ValueError(f"Write {key!r} as {meant[0]!r}, indented under 'metadata:'.")
    options = {key: metadata[key] for key in OPTIONS if key in metadata}
    for key, value in options.items():
        if not (isinstance(value, str) and value.strip(" ,")):
            raise ValueError(f"Give {key!r} one line of text, or remove it.")
    return options


def _other_files(main: Path) -> dict[str, bytes]:
    home = main.resolve().parent  # An installer may have made every file a link.

    def walk(folder: Path) -> Iterator[Path]:
        for path in _entries(folder):
            if path.is_dir() and not path.is_symlink():
                yield from walk(path)
            elif path.is_file() and path.resolve().is_relative_to(home):
                yield path
            else:
                raise ValueError(f"{path} is a link, or no ordinary file. Put a copy in its place.")

    paths = list(walk(main.parent))
    if len(paths) > MAX_FILES or sum(path.stat().st_size for path in paths) > MAX_SIZE:
        raise ValueError(f"Keep it to {MAX_FILES} files, and {MAX_SIZE >> 20} MiB in all.")
    others = (path for path in paths if path != main)
    return {path.relative_to(main.parent).as_posix(): path.read_bytes() for path in others}
