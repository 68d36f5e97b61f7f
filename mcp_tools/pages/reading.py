"""What a person sees on a page: its main content as Markdown, and its forms.

Only the rendered HTML is read. A template's context holds more than its user is shown.
"""

from __future__ import annotations

import re
from collections import Counter
from collections.abc import Callable
from dataclasses import dataclass
from functools import cache, cached_property
from itertools import filterfalse
from typing import TYPE_CHECKING, Any
from urllib.parse import quote

from mcp_tools.exceptions import ToolError
from mcp_tools.pages.hiding import hidden_in, keep_only_controls
from mcp_tools.secrets.results import current_mask
from mcp_tools.sources.html_forms import (
    CONTROLS,
    HtmlForm,
    base_of,
    parse,
    read_forms,
    resolve,
    words_in,
)

if TYPE_CHECKING:
    from selectolax.lexbor import LexborNode as Node

MAX_ABOUT = 120
MAX_DEPTH = 1_000
FEW_TAGS = 5_000  # However these are nested, they are soon parsed.

_MAIN = "main, [role=main]"
_NAVIGATION = "nav, body > header, body > footer, [role=navigation], [role=banner], .navbar"
_PAGING = ".pagination, [rel=next], [rel=prev], a[href*='page=']"
_NEVER_SHOWN = "script, style, template, noscript, noembed, noframes, title, datalist"
_UNSEEN = f"{_NEVER_SHOWN}, svg, canvas, iframe, object, .modal"
_IN_FORMS = (
    "form :is(label, button, .helptext, [id$=_helptext]), input, select, textarea, "
    "button:is([type=button], [form], .close)"
)
_NOT_ITS_WORDS = f"{CONTROLS}, {_NEVER_SHOWN}, label, a.btn, .helptext, [id$=_helptext]"
_ERRORS = (
    ".errorlist > li, .errornote, .invalid-feedback, .alert-danger, .alert-error, .error, "
    ".has-error .help-block, .help.is-danger, [id$=_error]"
)
_CODE = "pre, code, kbd, samp, tt"
# In these, and no others, the converter is known to keep code within its backticks.
_AROUND_BLOCKS = {"article", "aside", "blockquote", "body", "dd", "details", "div", "dl", "figure"}
_AROUND_BLOCKS |= {"footer", "form", "header", "li", "main", "ol", "p", "section", "span", "ul"}
_AROUND_SPANS = _AROUND_BLOCKS | {"h1", "h2", "h3", "h4", "table", "tbody", "td", "tr"}
_DRAWN_BY_SCRIPT = "script, canvas, noscript, iframe"
_ICON = re.compile(r"\b(?:icon|ic|fa|bi|glyphicon|mdi|ti)-(?!fw|solid|regular|lg|sm|\dx)([\w-]+)")
_EMPTY_ITEMS = re.compile(r"^-[ \t]*$\n?(?! )", re.MULTILINE)
_TAG = re.compile(
    r"<!--.*?(?:-->|\Z)|<(script|style|textarea)\b.*?(?:</\1|\Z)|<(/?)([a-z][^\s/>]*)([^>]*)",
    re.DOTALL,
)
_TAG_NAME = re.compile(r"<(/?[a-zA-Z][^\s/>]*|!--)[^>]*")
_CLOSED_AT_ONCE = re.compile(r" (\w+) /\1(?= )")
_VOID = {"area", "base", "br", "col", "embed", "hr", "img", "input", "link", "meta", "source"}
_VOID |= {"param", "track", "wbr"}
_END_IS_OPTIONAL = {"dd", "dt", "li", "optgroup", "option", "p", "tbody", "td", "th", "tr"}
_INLINE = {"a", "b", "code", "em", "font", "i", "label", "small", "span", "strong", "u"}
# The converter would double a backslash, so until it has run this noncharacter stands for one.
_ESCAPE = "\ufdd0"
_ESCAPES = re.compile(rf"(?<!\\)(\\*+){_ESCAPE}")
# Before what would make a link, its definition, a tag or an autolink, or a stray span of code.
_MARKUP = re.compile(r"(?<=\])(?=[(:])|(?=<(?!\s)|`)")
_MARKUP_IN_URL = re.compile(rf"(?<=\])\(|[<>`{_ESCAPE}]")
_MAY_HAVE_MARKUP = re.compile(  # Of HTML.
    rf'\](?:[(:]|\s*+<)|&lt;|="[^"<]*+<|`|{_ESCAPE}|!(?:<(?!a )[^<>]*+>)*+<a '
)
_BLANK_LINES = re.compile(r"\n{3,}")


@dataclass
class ShownForm:
    form: HtmlForm
    about: str  # The words in or beside it, which tell it from the others.
    is_navigation: bool


class Page:
    """Reading `text` takes the document apart, so the rest is read first."""

    def __init__(
        self, html: str, url: str, local: Callable[[str], str | None], *, navigation: bool = False
    ) -> None:
        """`local` gives the path and query of a URL that is on this site."""
        _check_depth(html)
        self._document = document = parse(html)
        self._local, self._base = local, base_of(document, url)
        body = document.body or document.root
        assert body is not None
        title = document.css_first("head > title")
        self.title = " ".join(title.text().split()) if title else ""
        hidden = hidden_in(body)
        forms = read_forms(html, url, document, keep_only_controls(hidden))
        form_nodes = document.css("form")
        for node in hidden:
            node.decompose(recursive=False)
        main = body.css_first(_MAIN)
        self._root = main if main and not navigation else body
        around = [] if navigation else body.css(_NAVIGATION)
        if main:  # Its own tabs and menus are a part of it.
            own = {each.mem_id for each in main.css(_NAVIGATION)} if around else ()
            around = [each for each in around if each.mem_id not in own]
        self._navigation = [each for each in around if not each.css_first(f"{_PAGING}, {_MAIN}")]
        self._has_script = bool(self._root.css_first(_DRAWN_BY_SCRIPT)) or (
            not self._root.text(strip=True) and bool(document.css_first("script"))
        )
        # Most pages have scripts at their end, so those say little of a page that has some text.
        drawn = "main script, [role=main] script, canvas, noscript, iframe"
        self._little = 200 if self._root.css_first(drawn) else 40
        self.forms = self._shown(forms, form_nodes)
        self._errors: dict[str, list[str]] = {}

    def errors(self, *, only_in_forms: bool = False) -> list[str]:
        """What is marked up as an error, for a view that validates with no Django form."""
        selector = f"form :is({_ERRORS})" if only_in_forms else _ERRORS
        if selector not in self._errors:  # Kept, as reading `text` may take some of them out.
            found = self._document.css(selector)
            self._errors[selector] = list(dict.fromkeys(filter(None, map(words_in, found))))
        return self._errors[selector]

    @property
    def needs_script(self) -> bool:
        """Whether there is little on it but what a script would draw."""
        has_forms = any(not each.is_navigation for each in self.forms)
        return self._has_script and not has_forms and len(self.text) < self._little

    @cached_property
    def text(self) -> str:
        root = self._root
        for node in root.css(":is(svg, i, span)[title], :is(svg, i, span)[aria-label]")[::-1]:
            if not node.text(strip=True):
                node.replace_with(words_in(node))
        for node in root.css("a"):
            self._tidy_link(node)
        for node in root.css("img"):
            self._tidy_image(node)
        for node in root.css("[colspan]"):  # Markdown writes out each cell that one spans.
            if len(node.attrs.sget("colspan")) > 1:
                del node.attrs["colspan"]
        # A dialog is not on show, and its forms are listed anyway. Inner nodes go first.
        for node in (*self._navigation[::-1], *root.css(f"{_UNSEEN}, {_IN_FORMS}")[::-1]):
            node.decompose(recursive=False)
        for node in root.css("table > caption")[::-1]:  # Or its links' addresses would be escaped.
            block = parse("<div></div>").css("div")[0]
            for child in node.iter(include_text=True):
                block.insert_child(child)
            (node.parent or node).insert_before(block)
            node.decompose(recursive=False)
        for node in root.css("table table"):  # It is moved out of its cell, with what wraps it.
            while (parent := node.parent) and parent.tag not in ("td", "th"):
                node = parent
            if parent:
                node.insert_before(" ")  # Or the text on either side would join.
        root.unwrap_tags(["b", "strong", "summary"])  # Sites use them for looks, which cost tokens.
        if _MAY_HAVE_MARKUP.search(html := root.html or ""):
            _escape_markup(root)
            html = root.html or ""
        written = _converter()(html)
        is_whole = not any("depth" in str(each.kind).lower() for each in written.warnings)
        text = written.content or "" if is_whole else _escaped(root.text(separator="\n"))
        if _ESCAPE in text:  # An even number of backslashes would only escape each other.
            text = _ESCAPES.sub(lambda run: run[1] + "\\" * (1 + len(run[1]) % 2), text)
        if "```" not in text:  # Those that held only a control.
            text = _EMPTY_ITEMS.sub("", text)
        return _BLANK_LINES.sub("\n\n", text).strip()

    def _shown(self, forms: list[HtmlForm], nodes: list[Node]) -> list[ShownForm]:
        if not forms:
            return []
        around = {form.mem_id for each in self._navigation for form in each.css("form")}
        rows: dict[int, str] = {}
        shown = []
        for form, node in zip(forms, nodes, strict=True):
            about = _words_around(node, rows) or form.id
            if len(about) > MAX_ABOUT:
                about = f"{about[: MAX_ABOUT - 1].rpartition(' ')[0]} …"  # A secret is never split.
            shown.append(ShownForm(form, about, node.mem_id in around))
        return shown

    def _tidy_link(self, node: Node) -> None:
        attributes = node.attrs
        href = attributes.sget("href").strip()
        if not href or href.lower().startswith(("#", "javascript:", "data:")):
            node.unwrap(delete_empty=True)
            return
        if not href.startswith("/") or href.startswith("//"):
            url = resolve(self._base, href)
            attributes["href"] = self._local(url) or url
        if not node.text(strip=True):
            icon = _ICON.search(node.html or "")
            node.insert_child(words_in(node) or (icon[1] if icon else "link"))
            node.strip_tags(["img"])
        if "title" in attributes:
            del attributes["title"]

    def _tidy_image(self, node: Node) -> None:
        source, words = node.attrs.sget("src").strip(), node.attrs.sget("alt").strip()
        if words and source and not source.startswith("data:"):
            node.attrs["src"] = resolve(self._base, source)
        else:
            node.replace_with(words)


def _check_depth(html: str) -> None:
    """Roughly, and before parsing, since the parser looks through all open elements at each tag."""
    if html.count("<") <= FEW_TAGS or _is_plainly_shallow(html):
        return
    stack, counts = [""], Counter[str]()
    for _, is_end, tag, rest in _TAG.findall(html.lower()):
        if is_end:
            if tag == stack[-1] or (counts[tag] and tag not in _INLINE):
                while (closed := stack.pop()) != tag:
                    counts[closed] -= 1
                counts[tag] -= 1
        elif tag and tag not in _VOID and not (rest.endswith("/") and counts["svg"]):
            if tag in _END_IS_OPTIONAL and stack[-1] in _END_IS_OPTIONAL:
                counts[stack.pop()] -= 1
            stack.append(tag)
            counts[tag] += 1
            if len(stack) > MAX_DEPTH + 1:
                raise ToolError(f"The page's HTML is nested over {MAX_DEPTH:,} deep.")


def _is_plainly_shallow(html: str) -> bool:
    """Whether few tags are left once the innermost elements are taken out, several times over.

    That settles a long, well-formed page with no loop over its tags.
    """
    tags = f" {' '.join(filterfalse(_VOID.__contains__, _TAG_NAME.findall(html)))} "
    for depth in range(10):
        if depth + tags.count(" ") <= MAX_DEPTH:
            return True
        tags = _CLOSED_AT_ONCE.sub("", tags)
    return False


def _words_around(form: Node, rows: dict[int, str]) -> str:
    """Those of its row in a table or a list, or else its own that are not a field's."""
    node: Node | None = form
    for _ in range(5):
        if (node := node.parent if node else None) and node.tag in ("tr", "li"):
            if node.mem_id not in rows:
                rows[node.mem_id] = _own_words(node)
            return rows[node.mem_id]
    return _own_words(form)


def _own_words(node: Node) -> str:
    copy = node.clone()
    for each in copy.css(_NOT_ITS_WORDS)[::-1]:
        each.decompose(recursive=False)
    return " ".join(copy.text(separator=" ").split())


def _escape_markup(root: Node) -> None:
    """Or what the site's users wrote could pass for one of the site's own links."""
    code = _plain_code(root)
    last = ""  # Of the text so far, as a tag or a comment may stand between two characters.
    # The converter moves such a table, so there is no telling which texts will meet.
    is_reordered = bool(root.css_first("table table, a table"))
    for node in list(root.traverse(include_text=True)):
        if text := node.text_content:
            after = "]" if is_reordered else last
            if node.mem_id not in code and (escaped := _escaped(text, after)) != text:
                node.replace_with(escaped)
            last = text.replace(_ESCAPE, "").rstrip()[-1:] or last
        elif node.tag == "a" and last == "!":  # Or it would be an image.
            node.insert_before(" ")
    # The converter writes these out as they are.
    for node in root.css("[title], [alt], [href], [src], [cite]"):
        for name, value in node.attributes.items():
            if value and name in ("title", "alt"):
                node.attrs[name] = _escaped(value)
            elif value and name in ("href", "src", "cite"):
                node.attrs[name] = _MARKUP_IN_URL.sub(lambda sign: quote(sign[0]), value)


def _plain_code(root: Node) -> set[int]:
    """The nodes that will stay within backticks. Any other code becomes ordinary text."""
    found, kept = root.css(_CODE), set[int]()
    for node in found:
        if node.mem_id not in kept and _is_plain(node, root):
            kept.update(each.mem_id for each in node.traverse(True))
    for node in found[::-1]:
        if node.mem_id not in kept:
            node.unwrap(delete_empty=True)
    return kept


def _is_plain(code: Node, root: Node) -> bool:
    is_block = code.tag == "pre"
    if not (is_block or (_stands_apart(code) and _has_only_text(code))):
        return False
    node = code
    while (parent := node.parent) and parent.mem_id != root.mem_id:
        if (node := parent).tag not in (_AROUND_BLOCKS if is_block else _AROUND_SPANS):
            return False
    return True


def _has_only_text(span: Node) -> bool:
    return all(each.tag == "span" for each in list(span.traverse())[1:])


def _stands_apart(span: Node) -> bool:
    """Straight after other code, its backticks would join that one's."""
    before = span.prev
    while before and before.text_content and not before.text_content.strip(_ESCAPE):
        before = before.prev
    return bool(before.text_content if before else span.parent and span.parent.tag != "span")


def _escaped(text: str, after: str = "") -> str:
    text = text.replace(_ESCAPE, "")
    if after == "]" and text.lstrip().startswith(("(", ":")):  # The spaces between may be dropped.
        start = len(text) - len(text.lstrip())
        return text[:start] + _ESCAPE + _escaped(text[start:])
    if not _MARKUP.search(text):
        return text
    if mask := current_mask():  # A secret would not be found with an escape in it.
        text = mask.text(text)
    return _MARKUP.sub(_ESCAPE, text)


@cache
def _converter() -> Callable[[str], Any]:
    import html_to_markdown as library

    settings: dict[str, Any] = {"compact_tables": True, "hidden_content": "reachable"}
    options = library.ConversionOptions(
        extract_metadata=False,
        infer_dimensions=False,
        autolinks=False,
        preprocessing=library.PreprocessingOptions(enabled=False),
        **settings,
    )
    return lambda html: library.convert(html, options)
