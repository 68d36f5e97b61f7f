import pytest
from django.core.management import CommandError, call_command

from mcp_tools.database.search import contains, json_contains, mentions, search_terms
from mcp_tools.models import ToolCall
from tests.admin.conftest import url

pytestmark = pytest.mark.django_db


@pytest.mark.parametrize(
    ("typed", "terms"),
    [
        ('blue  "Claude Code" mug', ["blue", "Claude Code", "mug"]),
        ("“Claude Code” 'my laptop'", ["Claude Code", "my laptop"]),
        ("O'Brien O'Neill", ["O'Brien", "O'Neill"]),
        ('"unclosed phrase', ["unclosed", "phrase"]),
        ("Cafe\u0301", ["Café"]),
        ('"" " "', []),
    ],
)
def test_a_search_is_words_and_quoted_phrases(typed, terms):
    assert search_terms(typed) == terms


@pytest.mark.parametrize("term", ["café", "CAFÉ", "chatgpt", 'É "100%" (c', "\\n", "😀"])
def test_text_is_found_in_any_case_and_script(term):
    text = 'Café "100%" (ChatGPT) \\n 😀'
    ToolCall.objects.create(client="Cafe 100 n", arguments={"name": "Cafe 100 n"})
    row = ToolCall.objects.create(client=text, arguments={"name": text})
    assert ToolCall.objects.get(contains("client", term)) == row
    assert ToolCall.objects.get(json_contains("arguments", term)) == row
    assert mentions(text, term) and not mentions("Cafe 100 n", term)


@pytest.mark.parametrize(
    "model", ["toolcall", "toolsetting", "accesstoken", "session", "storedcall", "connectedapp"]
)
def test_a_query_that_no_database_could_take_is_refused(browser, model):
    def page(**query):
        return browser.get(url(f"{model}_changelist"), query, follow=True).text

    assert "up to 50 words" not in page(q=" ".join(f"é{number}" for number in range(50)))
    assert "up to 50 words" in page(q="word " * 1_500)
    assert "filter cannot be used" in page(tool="a\0")


def test_the_command_refuses_a_long_search():
    with pytest.raises(CommandError, match="up to 50 words"):
        call_command("mcp", "calls", *["word"] * 51)
