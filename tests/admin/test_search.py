import pytest

from mcp_tools.models import ToolCall
from mcp_tools.models.search import contains, json_contains, mentions, search_terms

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
