"""Split a docstring into the description and the parameters' descriptions.

The parameter section is cut out of the text, rather than the text rebuilt from parsed parts, so
that everything else reaches the model just as its author wrote it.
"""

import inspect
import re
import textwrap

from docstring_parser import google, numpydoc, rest

_TITLES = r"(?:Args|Arguments|Parameters|Params|Keyword Arg(?:ument)?s|Other Parameters)"
_INDENTED = r"(?:\n*[ \t]+.*\n)"
_GOOGLE = re.compile(rf"^{_TITLES}:[ \t]*\n({_INDENTED}+)", re.M)
# A NumPy entry is a name, then a type or an indented line. That tells it from later prose.
_NUMPY_ENTRY = rf"\n*\*{{0,2}}\w+(?:, *\w+)*(?: *:.*\n{_INDENTED}*|\n{_INDENTED}+)"
_NUMPY = re.compile(rf"^{_TITLES}\n-{{3,}}\n((?:{_NUMPY_ENTRY})+)", re.M)
_SPHINX = re.compile(
    rf"^:(?:param|parameter|arg|argument|keyword|type) [^:]+:.*\n{_INDENTED}*", re.M
)
_SPHINX_TYPE = re.compile(r"\A(:\w+) [^:]* (\S+):")  # The parser refuses a type with spaces.
_GOOGLE_ENTRY = re.compile(r"[^:\s]+(?: *\(.*?\))? *:")


def split_docstring(docstring: str | None) -> tuple[str, dict[str, str]]:
    text = inspect.cleandoc(docstring or "") + "\n"
    # cleandoc() flattens a section that starts on the docstring's first line.
    text = re.sub(rf"\A({_TITLES}:\n)((?:\S.*\n(?:[ \t].*\n)*)+)", _indent_section, text)
    sections = [
        *(google.parse(_google_section(body)) for body in _GOOGLE.findall(text)),
        *(numpydoc.parse(f"\nParameters\n----------\n{body}") for body in _NUMPY.findall(text)),
        *(
            rest.parse("\n" + _SPHINX_TYPE.sub(r"\1 \2:", entry, count=1))
            for entry in _SPHINX.findall(text)
        ),
    ]
    parameters = {
        name.strip(" *"): " ".join(parameter.description.split())
        for section in sections
        for parameter in section.params
        for name in parameter.arg_name.split(",")
        if parameter.description
    }
    for pattern in (_GOOGLE, _NUMPY, _SPHINX):
        text = pattern.sub("", text)
    return re.sub(r"\n{3,}", "\n\n", text).strip(), parameters


def _indent_section(section: re.Match[str]) -> str:
    return section[1] + textwrap.indent(section[2], "    ")


def _google_section(body: str) -> str:
    """The section as the parser wants it: a line that starts no entry continues the last one."""
    lines = ["", "Args:", "    _:"]
    for line in textwrap.dedent(body).splitlines():
        lines.append(("    " if _GOOGLE_ENTRY.match(line) else "        ") + line)
    return "\n".join(lines)
