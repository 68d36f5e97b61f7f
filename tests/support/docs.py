import re

from tests.support.sites import ROOT


def blocks_of(page, language):
    return re.findall(rf"^```{language}\n(.*?)^```", (ROOT / page).read_text(), re.M | re.S)


def block_of(page, language, containing=""):
    return next(block for block in blocks_of(page, language) if containing in block)
