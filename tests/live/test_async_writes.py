"""An async tool's transaction, on a real event loop and real threads."""

import secrets

import pytest

from tests.support.http import text_of
from tests.support.sites import FAULTS, eventually


@pytest.fixture(scope="module")
def site(sites, entry):
    with sites(**FAULTS) as site:
        site.client = site.serve(entry=entry).client()
        yield site


@pytest.fixture
def text():
    return secrets.token_hex(4)


@pytest.mark.parametrize("how", ["", "own block", "channels"])
def test_its_writes_stand_or_fall_together(site, text, how):
    assert site.client.call("write_async", text=text, how=how, fail=True)["isError"]
    assert [site.notes(text), site.notes(f"{text} hook")] == [0, 0]
    assert site.client.text("write_async", text=text, how=how) == "saved"
    assert [site.notes(text), site.notes(f"{text} hook")] == [2, how == "own block"]
    assert eventually(lambda: len(site.outcomes(text)) == 2)


@pytest.mark.parametrize("how", ["", "own block", "channels"])
def test_a_read_keeps_none_of_them(site, text, how):
    result = site.client.call("read_and_write_async", text=text, how=how)
    assert "Nothing was kept" in result["content"][1]["text"] and not result.get("isError")
    assert [site.notes(text), site.notes(f"{text} hook")] == [0, 0]


@pytest.mark.parametrize("tool", ["write_async", "read_and_write_async"])
def test_a_write_that_the_transaction_cannot_follow_is_refused(site, text, tool):
    assert site.client.call(tool, text=text, how="another thread")["isError"]
    assert site.notes(text) == 0


def test_a_timeout_rolls_back_what_its_blocking_code_goes_on_to_write(site, text):
    gate = site.gate()
    said = text_of(gate.in_time(site.client).call("roll_back_past_a_timeout", gate=gate.name))
    gate.open()
    assert "It changed nothing." in said
    assert site.client.text("write_async", text=text) == "saved"
    assert eventually(lambda: site.outcomes(gate.name)) == ["cancelled"]
    assert site.notes(gate.name) == 0
