import pytest
from django.contrib import admin
from django.db.models.functions import Lower

from mcp_tools.models import ToolCall
from tests.modeladmin.library.models import Author, Book, Loan, Terminal

MASK, KEY = "********", "live-4f9a2c7e1b"
OPTIONS = {"host": "pay.example", "auth": {"password": "hunter2hunter2"}}


class Terminals(admin.TabularInline):
    model = Terminal


class AuthorAdmin(admin.ModelAdmin):
    inlines = [Terminals]


class TerminalAdmin(admin.ModelAdmin):
    list_display = ["name", "api_key", "hint", "folded"]
    list_filter = ["api_key"]
    search_fields = ["name", "^api_key"]
    actions = ["rotate_api_key", "restart"]

    @admin.display(ordering="-api_key")
    def hint(self, terminal):
        return f"Its key is {terminal.api_key}."

    @admin.display(ordering=Lower("api_key").desc())
    def folded(self, terminal):
        return ""

    def rotate_api_key(self, request, terminals):
        pass

    def restart(self, request, terminals):
        pass


@pytest.fixture
def boss(serve):
    Terminal.objects.create(pk=101, name="Till", author_id=101, api_key=KEY, options=OPTIONS)
    return serve({Terminal: TerminalAdmin, Author: AuthorAdmin})


def stored():
    return Terminal.objects.values_list("name", "api_key", "options").get()


def test_a_secret_comes_out_masked(boss):
    (listed,) = boss.value("list_library_terminal")["results"]
    assert (listed["api_key"], listed["hint"]) == (MASK, f"Its key is {MASK}.")
    (inline,) = boss.value("view_library_author", id=101)["terminal_set"]
    for row in (boss.value("view_library_terminal", id=101), inline):
        assert row["api_key"] == MASK
        assert row["options"] == {"host": "pay.example", "auth": {"password": MASK}}


def test_a_secret_is_nothing_to_search_filter_or_order_by(boss, client):
    assert "api_key" not in str(boss.tools()["list_library_terminal"].input_schema)
    counts = [boss.value("list_library_terminal", search=s)["count"] for s in ("Till", "live")]
    assert counts == [1, 0]
    assert "Unknown argument" in boss.failure("list_library_terminal", api_key=KEY)
    for column in ("api_key", "hint", "folded"):
        assert "It orders by: name." in boss.failure("list_library_terminal", ordering=column)
    client.force_login(boss.user)
    assert client.get("/unusual/library/terminal/?q=live").context["cl"].result_count == 1


def test_a_list_that_searches_only_secrets_has_no_search(serve):
    class LoanAdmin(admin.ModelAdmin):
        def get_search_fields(self, request):
            return ["clerk__auth_token__key", "book__pin__startswith"]

    assert "no search" in serve({Loan: LoanAdmin}).failure("list_library_loan", search="1")


def test_a_mask_that_is_sent_back_keeps_the_stored_value(boss):
    shown = boss.value("view_library_terminal", id=101)
    shown["options"]["host"] = "new.example"
    boss.value("change_library_terminal", **shown | {"name": "Desk"})
    assert stored() == ("Desk", KEY, OPTIONS | {"host": "new.example"})
    (row,) = boss.value("view_library_author", id=101)["terminal_set"]
    boss.value("change_library_author", id=101, terminal_set=[row | {"name": "Door"}])
    assert stored() == ("Door", KEY, OPTIONS | {"host": "new.example"})


def test_a_mask_in_a_password_box_keeps_the_stored_value(agent):
    Book.objects.update(pin="1234")
    assert agent("boss").value("change_library_book", id=101, pin=MASK)["pin"] == MASK
    assert Book.objects.get(pk=101).pin == "1234"


def test_a_mask_that_stands_for_nothing_is_refused(boss):
    row = {"name": "Copy", "api_key": MASK}
    for problem, refusal in [
        ("api_key", boss.failure("add_library_terminal", author=101, **row)),
        (
            "terminal_set.0.api_key",
            boss.failure("change_library_author", id=101, terminal_set=[row]),
        ),
        ("options", boss.failure("change_library_terminal", id=101, options={"other": MASK})),
    ]:
        assert f"{problem}: {MASK} stands for a secret" in refusal
    assert stored() == ("Till", KEY, OPTIONS)


def test_a_secret_argument_is_kept_out_of_the_log(boss, configure):
    configure(SECRET_FIELDS=["library.Terminal.name"])
    boss.value("change_library_author", id=101, terminal_set=[{"id": 101, "name": "sesame"}])
    assert ToolCall.objects.get().arguments["terminal_set"] == [{"id": 101, "name": MASK}]


@pytest.mark.parametrize(
    ("options", "is_on"), [({}, False), ({"rotate_*": {"enabled": True}}, True)]
)
def test_an_action_named_for_a_credential_starts_off(serve, options, is_on):
    tools = serve({Terminal: TerminalAdmin}, options).tools()
    assert "restart_library_terminal" in tools
    assert ("rotate_api_key_library_terminal" in tools) == is_on
