import pytest

from tests.modeladmin.library.admin import mail
from tests.modeladmin.library.models import Book, Shelf


def shelves_of(pk):
    return [shelf.name for shelf in Book.objects.get(pk=pk).shelves.all()]


def test_messages_are_the_result(clerk):
    assert clerk.value("lend_library_book", ids=[101, "102", 101]) == {"messages": ["2 lent."]}


@pytest.mark.parametrize("ids", [[], None, [101, 104], [101, 999], [101, "x"], [10**30]])
def test_every_id_must_be_within_reach(clerk, ids):
    assert "internal error" not in clerk.failure("lend_library_book", ids=ids)
    assert not Book.objects.filter(state="out").exists()


def test_filters_decide_what_is_within_reach(clerk):
    assert "id 101" in clerk.failure("lend_library_book", ids=[101], filters={"band": "high"})
    clerk.value("lend_library_book", ids=[103], filters={"band": "high"})


def test_an_error_message_undoes_nothing(clerk):
    result = clerk.value("spoil_library_book", ids=[101])
    assert result["messages"] == ["Warning: The printer is down."]
    assert "Some changes were saved" in result["notice"]
    assert Book.objects.get(pk=101).name == "Spoilt"


def test_a_download_is_a_file(clerk):
    (block,) = clerk.call_tool("export_library_book", ids=[102, 101]).content
    assert (block.resource.uri, block.resource.text) == ("file:///books.csv", "Atlas\nBestiary")


def test_the_fields_beside_the_action_menu_are_arguments(boss):
    assert boss.tools()["rename_library_shelf"].input_schema["required"] == ["ids", "suffix"]
    assert "suffix: Ensure" in boss.failure("rename_library_shelf", ids=["b"], suffix="long")
    boss.value("rename_library_shelf", ids=["b"], suffix="x")
    assert Shelf.objects.get(pk="b").name == "x"


def test_an_intermediate_form_is_filled_from_the_arguments(clerk):
    assert clerk.value("move_library_book", ids=[101], shelf="Barn") == {"messages": ["Moved."]}
    assert (shelves_of(101), shelves_of(102)) == (["Barn"], [])
    assert "Unknown argument" in clerk.failure("move_library_book", ids=[102], shelf="b", x=1)
    assert "note: Null" in clerk.failure("move_library_book", ids=[102], shelf="b", note="\0")


def test_an_intermediate_form_is_put_to_the_user(agent):
    clerk = agent("clerk", answers=[False, {"shelf": "b", "note": "Asked."}])
    assert "nothing was done" in clerk.failure("move_library_book", ids=[101])
    assert clerk.value("move_library_book", ids=[101]) == {"messages": ["Asked."]}
    assert (clerk.questions[0]["message"], shelves_of(101)) == ("Move where?", ["Barn"])


def test_a_client_that_cannot_ask_is_told_the_arguments(agent):
    assert "b = Barn" in agent("clerk", capabilities={}).failure("move_library_book", ids=[101])


@pytest.mark.parametrize("action", ["review", "elsewhere"])
def test_any_other_page_needs_a_browser(clerk, action):
    assert "needs a browser" in clerk.failure(f"{action}_library_book", ids=[101])
    assert Book.objects.get(pk=101).notes == ""


def test_an_argument_that_nothing_takes_is_refused(clerk):
    assert "Unknown argument" in clerk.failure("announce_library_book", ids=[101], dry_run=True)
    assert mail == []
    assert "Unknown argument" in clerk.failure("export_library_book", ids=[101], format="pdf")


def test_deleting_says_what_went_or_what_protects(boss):
    assert "Loan: Spring" in boss.failure("delete_library_book", id=102)
    assert "Loan: Spring" in boss.failure("delete_selected_library_book", ids=[101, 102])
    assert boss.value("delete_library_book", id=101) == {
        "deleted": ["Book: Atlas", "Copy: First"],
        "counts": {"books": 1, "copys": 1},
    }
    assert "Copy: Erste" in boss.value("delete_selected_library_book", ids=[104])["deleted"]
