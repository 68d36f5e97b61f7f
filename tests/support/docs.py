import re

from tests.support.sites import ROOT

PAGES = ["README.md", *(f"docs/{page.name}" for page in sorted((ROOT / "docs").glob("*.md")))]


def blocks_in(page):
    """The language and the text of each block of code, in order."""
    return re.findall(r"^```(\S*)\n(.*?)^```", (ROOT / page).read_text(), re.M | re.S)


def blocks_of(page, language):
    return [text for each, text in blocks_in(page) if each == language]


def block_of(page, language, containing=""):
    return next(block for block in blocks_of(page, language) if containing in block)


def table_under(page, heading):
    """The cells of each row of the first table below a heading, without its header."""
    pattern = rf"^#+ {re.escape(heading)}\n.*?^((?:\|[^\n]*\n)+)"
    table = re.search(pattern, (ROOT / page).read_text(), re.M | re.S)[1]
    return [row.strip("| ").split(" | ") for row in table.splitlines()[2:]]


def code_in(text):
    return re.findall(r"`([^`]+)`", text)
