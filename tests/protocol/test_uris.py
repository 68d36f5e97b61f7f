import gc
import sys
from urllib.parse import quote, urlencode

import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

from mcp_tools.protocol.uris import URITemplate

TEXT = st.text(min_size=1).filter(lambda text: ".." not in text and text[0] not in "/\\")


@given(TEXT, TEXT, TEXT, st.dictionaries(st.sampled_from("ab"), TEXT))
def test_a_template_reads_back_what_was_put_in(first, path, last, query):
    uri = f"x://{quote(first, safe='')}/in/{quote(path)}/{quote(last, safe='')}.json"
    uri += f"?{urlencode(query)}" * bool(query)
    template = URITemplate("x://{first}/in/{+path}/{last}.json{?a,b}")
    assert template.match(uri) == {"first": first, "path": path, "last": last, **query}


@pytest.mark.parametrize(
    "template, uri",
    [
        ("x://{a}", "x://b/c"),
        ("x://{a}", "x://"),
        ("x://{a}/{b}", "x://only"),
        ("x://{a}", "x://b?c=1"),
        ("x://a{?b}", "x://a?c=1"),
        ("x://a{?b}", "x://a?b=1&b=2"),
        ("x://{+path}", "x://a/../b"),
        ("x://{name}", "x://%2E%2E%2Fb"),
        ("x://{name}", "x://%2Fetc"),
        ("x://in/{+path}", "x://in//etc"),
    ],
)
def test_other_uris_do_not_match(template, uri):
    assert URITemplate(template).match(uri) is None


@settings(max_examples=30)
@given(st.text("a-/.", min_size=1, max_size=6))
def test_matching_never_backtracks(unit):
    """Each step is one pass over the text, so linear time means that steps do not multiply."""
    template = URITemplate("x://{a}-{b}-{c}.{+d}-{e}/end")

    def steps(repeats):
        calls, uri = [], f"x://{unit * repeats}/end"
        gc.disable()  # Or a collection's callbacks and finalizers would count as steps.
        sys.setprofile(lambda frame, event, function: calls.append(event))
        try:
            template.match(uri)
        finally:
            sys.setprofile(None)
            gc.enable()
        return len(calls)

    steps(50)  # Compiles a pattern.
    assert steps(50_000) == steps(50)


def test_a_path_that_follows_the_scheme_may_be_absolute():
    assert URITemplate("file://{+path}").match("file:///a/b") == {"path": "/a/b"}
