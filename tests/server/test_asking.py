from decimal import Decimal
from typing import Literal

import pytest
from asgiref.sync import sync_to_async
from mcp_types import CreateMessageResult, ListRootsResult, Root, TextContent
from pydantic import BaseModel, Field, SecretStr

from mcp_tools import Context, Hint, ToolError
from mcp_tools.models import AccessToken, ToolSetting
from mcp_tools.testing import MCPError
from tests.site.desk.models import Note
from tests.support.http import MIDDLE, OLDEST, SESSION, STATELESS, text_of


class Order(BaseModel):
    count: int = Field(ge=1, title="How many")
    size: Literal[1, 2] = 1
    price: Decimal = Decimal("1.5")
    note: str | None = None


@pytest.mark.parametrize("revision", [MIDDLE, SESSION, STATELESS])
@pytest.mark.parametrize("action", ["accept", "decline", "cancel"])
def test_each_answer_is_distinct_and_earlier_writes_happen_once(registry, mcp, revision, action):
    @registry.tool
    def check(ctx: Context):
        Note.objects.create()
        try:
            answer = ctx.ask("Sure?")
        except Exception:
            return "swallowed"
        return [answer.action, answer.accepted, bool(answer)]

    mcp.revision, mcp.answers = revision, [action]
    accepted = "true" if action == "accept" else "false"
    assert text_of(mcp.call_tool("check")) == f'["{action}",{accepted},{accepted}]'
    assert Note.objects.count() == 1


def test_a_model_becomes_a_flat_form_and_a_bad_answer_is_asked_again(registry, mcp):
    @registry.tool
    async def order(ctx: Context):
        return ctx.ask("What?", Order).data

    mcp.answers = [{"count": 0}, {"count": 2, "size": "2", "price": None}]
    data = mcp.call_tool("order").structured_content
    assert data == {"count": 2, "size": 2, "price": "1.5", "note": None}
    first, second = mcp.questions
    assert first["requestedSchema"]["properties"] == {
        "count": {"type": "integer", "minimum": 1, "title": "How many"},
        "size": {"type": "string", "enum": ["1", "2"], "default": "1", "title": "Size"},
        "price": {"type": "number", "default": 1.5, "title": "Price"},
        "note": {"type": "string", "title": "Note"},
    }
    assert "count: Input should be greater than or equal to 1" in second["message"]


def test_a_raw_schema_is_enforced_and_downgraded(registry, mcp):
    field = {"type": "string", "default": "r", "oneOf": [{"const": "r", "title": "Red"}]}

    @registry.tool
    def pick(ctx: Context):
        return ctx.ask("Which?", {"properties": {"colour": field}}).data

    mcp.revision, mcp.answers = MIDDLE, [{"colour": "g"}, {"colour": "r"}]
    assert text_of(mcp.call_tool("pick")) == '{"colour":"r"}'
    asked = mcp.questions[0]["requestedSchema"]["properties"]["colour"]
    assert asked == {"type": "string", "enum": ["r"], "enumNames": ["Red"]}


@pytest.mark.parametrize("revision", [SESSION, STATELESS])
def test_url_mode_has_an_id_only_where_the_revision_does(registry, mcp, revision):
    @registry.tool
    def pay(ctx: Context):
        return ctx.ask("Pay here.", url="https://example.com/pay").action

    mcp.revision, mcp.answers = revision, [True]
    assert text_of(mcp.call_tool("pay")) == "accept"
    assert (mcp.questions[0]["mode"], "elicitationId" in mcp.questions[0]) == (
        "url",
        revision == SESSION,
    )


def test_rounds_repeats_and_several_at_once(registry, mcp):
    runs = []

    @registry.tool
    def many(ctx: Context):
        runs.append(1)
        ctx.progress(1)
        twice = [ctx.ask("Again?").action for _ in range(2)]
        sample, roots = ctx.gather(lambda: ctx.sample("Hi"), ctx.roots)
        return [*twice, sample.content.text, str(roots[0].uri)]

    reply = CreateMessageResult(role="assistant", model="m", content=TextContent(text="Hello"))
    mcp.answers = [True, False, reply, ListRootsResult(roots=[Root(uri="file:///a")])]
    assert text_of(mcp.call_tool("many")) == '["accept","decline","Hello","file:///a"]'
    assert (len(runs), len(mcp.progress)) == (4, 1)


def test_an_answer_does_not_carry_over_to_a_changed_question(registry, mcp):
    amounts = iter([5, 500, 500])

    @registry.tool
    def refund(ctx: Context):
        return ctx.ask(f"Refund {next(amounts)}?", key="refund").action

    mcp.answers = [True, False]
    assert text_of(mcp.call_tool("refund")) == "decline"


def test_a_question_that_is_never_the_same_twice_soon_ends_in_an_error(registry, mcp):
    drafts = iter(range(30))

    @registry.tool
    def publish(ctx: Context):
        return ctx.ask(f"Publish draft {next(drafts)}?").action

    mcp.answers = [True] * 30
    assert "words its question differently" in text_of(mcp.call_tool("publish"))
    assert len(mcp.questions) == 3


def test_several_of_a_set_of_numbers_are_offered_as_text(registry, mcp):
    class Sizes(BaseModel):
        sizes: list[Literal[1, 2]]

    @registry.tool
    def choose(ctx: Context):
        return ctx.ask("Which?", Sizes).data.sizes

    mcp.answers = [{"sizes": ["2"]}]
    assert text_of(mcp.call_tool("choose")) == "[2]"
    assert mcp.questions[0]["requestedSchema"]["properties"]["sizes"]["items"]["enum"] == ["1", "2"]


def test_endless_questions_end_in_an_error(registry, mcp):
    @registry.tool
    def nag(ctx: Context):
        while ctx.ask("More?"):
            pass

    mcp.answers = [True] * 30
    assert "after 25 rounds" in text_of(mcp.call_tool("nag"))


def test_a_client_that_cannot_ask_gets_the_default_or_an_error(registry, mcp):
    @registry.tool
    def lenient(ctx: Context):
        no, yes = ctx.ask("A?", default=False), ctx.ask("B?", Order, default=Order(count=3))
        return [no.action, yes.action, yes.data.count]

    registry.tool(lambda: "ran", name="strict", confirm=True)
    mcp.capabilities = {"elicitation": {"url": {}}}
    assert text_of(mcp.call_tool("lenient")) == '["decline","accept",3]'
    with pytest.raises(MCPError) as error:
        mcp.call_tool("strict")
    assert error.value.data == {"requiredCapabilities": {"elicitation": {"form": {}}}}
    mcp.revision, mcp.capabilities = OLDEST, {"elicitation": {}}
    assert "needs elicitation" in text_of(mcp.call_tool("strict"))


def test_confirmation_shows_the_arguments_and_comes_after_validation(registry, mcp):
    @registry.tool(confirm="Really pay?")
    def pay(amount: int, pin: SecretStr):
        return "paid"

    assert "amount: " in text_of(mcp.call_tool("pay", amount="lots", pin="1234"))
    mcp.answers = [False, True]
    assert "declined" in text_of(mcp.call_tool("pay", amount=5, pin="1234"))
    assert text_of(mcp.call_tool("pay", amount=5, pin="1234")) == "paid"
    assert mcp.questions[0]["message"] == 'Really pay?\n\n{\n  "amount": 5,\n  "pin": "********"\n}'


def test_access_is_checked_again_after_the_user_answers(registry, mcp):
    class Late(list):
        def pop(self, index):
            ToolSetting.objects.create(registry="test", name="pay", enabled=False)
            return super().pop(index)

    registry.tool(lambda: "paid", name="pay", confirm=True)
    mcp.answers = Late([True])
    with pytest.raises(MCPError, match="Unknown tool"):
        mcp.call_tool("pay")


def test_a_question_without_a_scripted_answer_fails_the_test(registry, mcp):
    registry.tool(lambda: "paid", name="pay", confirm=True)
    with pytest.raises(AssertionError, match="Run pay"):
        mcp.call_tool("pay")


class TestRequestState:
    @pytest.fixture(params=["sync", "async"])
    def refund(self, request, declare):
        attempts = []

        def sync(order: int):
            attempts.append(order)
            if order == 13 and len(attempts) == 1:
                raise ToolError("Try again.")
            return Note.objects.create(text="refunded").text

        async def later(order: int):
            return await sync_to_async(sync)(order)

        declare(sync if request.param == "sync" else later, name="refund", confirm=True)
        return request.param

    def accepted(self, http, order=1):
        asked = http.call("refund", order=order)
        assert asked["resultType"] == "input_required"
        return {
            "name": "refund",
            "arguments": {"order": order},
            "requestState": asked["requestState"],
            "inputResponses": {key: {"action": "accept"} for key in asked["inputRequests"]},
        }

    def test_it_is_good_for_one_run(self, http, refund):
        retry = self.accepted(http)
        assert text_of(http.result("tools/call", retry)) == "refunded"
        assert "already used" in http.send("tools/call", retry).refusal[2]
        assert Note.objects.count() == 1

    def test_a_failed_run_can_be_repeated_only_if_it_was_rolled_back(self, http, refund):
        retry = self.accepted(http, order=13)
        assert http.result("tools/call", retry)["isError"]
        again = http.send("tools/call", retry).final
        assert ("result" in again, Note.objects.exists()) == (refund == "sync",) * 2

    def test_one_altered_foreign_or_expired_runs_nothing(self, http, boss, refund, configure):
        retry = self.accepted(http)
        other = http.but(token=AccessToken.objects.issue(boss)[1])
        for client, params in [
            (http, {**retry, "requestState": "x" + retry["requestState"]}),
            (http, {**retry, "arguments": {"order": 2}}),
            (other, retry),
        ]:
            assert "altered" in client.send("tools/call", params).refusal[2]
        configure(ASK_TIMEOUT=1e-9)
        assert "expired" in http.send("tools/call", retry).refusal[2]
        assert not Note.objects.exists()

    def test_an_answer_without_one_confirms_nothing(self, http, refund):
        retry = {**self.accepted(http), "requestState": None}
        assert http.result("tools/call", retry)["resultType"] == "input_required"

    @pytest.mark.parametrize("hints, kind", [(Hint.READ_ONLY, "complete"), ({}, "input_required")])
    def test_only_a_read_only_tool_takes_an_answer_sent_ahead(self, http, declare, hints, kind):
        def greet(ctx: Context):
            return ctx.ask("Hello?", key="hello").action

        declare(greet, annotations=hints)
        params = {"name": "greet", "inputResponses": {"hello": {"action": "accept"}}}
        assert http.result("tools/call", params)["resultType"] == kind
