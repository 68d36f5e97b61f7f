"""What the official conformance suite expects of a server. It fixes the names and the wording."""

import asyncio
import base64
import io
import json
import wave
from datetime import datetime, time
from decimal import Decimal
from typing import Annotated

from mcp_types import (
    AudioContent,
    EmbeddedResource,
    ImageContent,
    ResourceLink,
    TextResourceContents,
)
from PIL import Image
from pydantic import BaseModel, Field, create_model

from mcp_tools import Context, Hint, ToolError, prompt, registry, resource, tool


def png():
    Image.new("RGB", (1, 1), "red").save(buffer := io.BytesIO(), "PNG")
    return buffer.getvalue()


def picture():
    return ImageContent(data=base64.b64encode(png()).decode(), mime_type="image/png")


def embedded(uri, text, mime_type="text/plain"):
    return EmbeddedResource(resource=TextResourceContents(uri=uri, mime_type=mime_type, text=text))


def form(field, kind=str):
    return create_model("Form", **{field: (kind, ...)})


def fixture(function):
    return tool(function, annotations=Hint.READ_ONLY, description=function.__name__)


@fixture
def test_simple_text():
    return "This is a simple text response for testing."


@fixture
def test_image_content():
    return picture()


@fixture
def test_audio_content():
    with wave.open(buffer := io.BytesIO(), "wb") as sound:
        sound.setparams((1, 1, 8000, 0, "NONE", ""))
        sound.writeframes(bytes(8))
    return AudioContent(data=base64.b64encode(buffer.getvalue()).decode(), mime_type="audio/wav")


@fixture
def test_embedded_resource():
    return embedded("test://embedded-resource", "This is an embedded resource content.")


@fixture
def test_multiple_content_types():
    data = json.dumps({"test": "data", "value": 123})
    document = embedded("test://mixed-content-resource", data, "application/json")
    return ["Multiple content types test:", picture(), document]


@fixture
async def test_tool_with_logging(ctx: Context):
    for line in ("Tool execution started", "Tool processing data", "Tool execution completed"):
        ctx.log("info", line)
        await asyncio.sleep(0.05)
    return "Logged."


@fixture
def test_logging_tool(ctx: Context):
    ctx.log("info", "A line.")
    return "Logged."


@fixture
def test_error_handling():
    raise ToolError("This tool intentionally returns an error for testing")


@fixture
async def test_tool_with_progress(ctx: Context):
    for done in (0, 50, 100):
        ctx.progress(done, 100)
        await asyncio.sleep(0.05)
    return "Finished."


@fixture
def test_sampling(prompt: str, ctx: Context):
    return f"LLM response: {ctx.sample(prompt, max_tokens=100).content.text}"


@fixture
def test_missing_capability(ctx: Context):
    return ctx.sample("Anything.").content.text


class Account(BaseModel):
    username: str = Field(description="User's response")
    email: str = Field(description="User's email address")


@fixture
def test_elicitation(message: str, ctx: Context):
    return f"User response: {ctx.ask(message, Account)}"


def completed(ctx, **fields):
    answer = ctx.ask("Please fill this in.", {"type": "object", "properties": fields})
    return f"Elicitation completed: action={answer.action}, content={json.dumps(answer.data)}"


@fixture
def test_elicitation_sep1034_defaults(ctx: Context):
    return completed(
        ctx,
        name={"type": "string", "default": "John Doe"},
        age={"type": "integer", "default": 30},
        score={"type": "number", "default": 95.5},
        status={"type": "string", "enum": ["active", "inactive", "pending"], "default": "active"},
        verified={"type": "boolean", "default": True},
    )


@fixture
def test_elicitation_sep1330_enums(ctx: Context):
    plain = {"type": "string", "enum": ["option1", "option2", "option3"]}
    titled = [{"const": f"value{n}", "title": f"Choice {n}"} for n in (1, 2, 3)]
    return completed(
        ctx,
        untitledSingle=plain,
        titledSingle={"type": "string", "oneOf": titled},
        legacyEnum={"type": "string", "enum": ["opt1", "opt2"], "enumNames": ["One", "Two"]},
        untitledMulti={"type": "array", "items": plain},
        titledMulti={"type": "array", "items": {"anyOf": titled}},
    )


@fixture
def test_streaming_elicitation(ctx: Context):
    return ctx.ask("Go on?").action


def ask_name(ctx, key="user_name"):
    return ctx.ask("What is your name?", form("name"), key=key).data.name


@fixture
def test_input_required_result_elicitation(ctx: Context):
    return f"Hello, {ask_name(ctx)}!"


@fixture
def test_input_required_result_sampling(ctx: Context):
    question = "What is the capital of France?"
    return ctx.sample(question, max_tokens=100, key="capital_question").content.text


@fixture
def test_input_required_result_list_roots(ctx: Context):
    return [str(root.uri) for root in ctx.roots(key="client_roots")]


@fixture
def test_input_required_result_request_state(ctx: Context):
    return f"state-ok: {ctx.ask('Please confirm', form('ok', bool), key='confirm').data.ok}"


@fixture
def test_input_required_result_tampered_state(ctx: Context):
    return ctx.ask("Please confirm", form("ok", bool), key="confirm").action


@fixture
def test_input_required_result_multiple_inputs(ctx: Context):
    name, greeting, roots = ctx.gather(
        lambda: ask_name(ctx),
        lambda: ctx.sample("Generate a greeting", max_tokens=50, key="greeting"),
        lambda: ctx.roots(key="client_roots"),
    )
    return f"{greeting.content.text} {name}, you have {len(roots)} roots."


@fixture
def test_input_required_result_multi_round(ctx: Context):
    name = ask_name(ctx, "step1")
    return f"{name} likes {ctx.ask('Which colour?', form('color'), key='step2').data.color}."


@fixture
def test_input_required_result_capabilities(ctx: Context):
    return ctx.gather(lambda: ctx.ask("Go on?", default=True).action, lambda: ctx.sample("Hello."))


@fixture
def test_trigger_tool_change():
    registry.list_changed("tools")


@fixture
def test_trigger_prompt_change():
    registry.list_changed("prompts")


@fixture
def test_custom_header(region: Annotated[str, Field(json_schema_extra={"x-mcp-header": "Region"})]):
    return region


TEXT = {"type": "string"}
CONTACT = {
    "$schema": "https://json-schema.org/draft/2020-12/schema",
    "type": "object",
    "$defs": {
        "address": {
            "$anchor": "addressDef",
            "type": "object",
            "properties": {"street": TEXT, "city": TEXT},
        }
    },
    "properties": {
        **dict.fromkeys(["name", "phone", "email"], TEXT),
        "address": {"$ref": "#/$defs/address"},
        "contactMethod": {**TEXT, "enum": ["phone", "email"]},
    },
    "allOf": [{"anyOf": [{"required": ["phone"]}, {"required": ["email"]}]}],
    "if": {"properties": {"contactMethod": {"const": "phone"}}, "required": ["contactMethod"]},
    "then": {"required": ["phone"]},
    "else": {"required": ["email"]},
    "additionalProperties": False,
}


@tool(input_schema=CONTACT)
def json_schema_2020_12_tool(**contact):
    """Tool with JSON Schema 2020-12 features"""
    return contact


@resource("test://static-text", mime_type="text/plain")
def static_text():
    """Some text."""
    return "This is the content of the static text resource."


resource("test://static-binary", png, mime_type="image/png", description="A picture.")
resource("test://watched-resource", static_text, name="watched")


@resource("test://template/{id}/data")
def template_data(id: str):
    """Data for an id."""
    return {"id": id, "templateTest": True, "data": f"Data for ID: {id}"}


@prompt
def test_simple_prompt():
    """No arguments."""
    return "This is a simple prompt for testing."


@prompt(complete={"arg1": ["paris", "park", "party"]})
def test_prompt_with_arguments(arg1: str, arg2: str):
    """Two arguments."""
    return f"Prompt with arguments: arg1='{arg1}', arg2='{arg2}'"


@prompt
def test_prompt_with_embedded_resource(resourceUri: str):
    """With a resource."""
    document = embedded(resourceUri, "Embedded resource content for testing.")
    return [document, "Please process the embedded resource above."]


@prompt
def test_prompt_with_image():
    """With a picture."""
    return [picture(), "Please analyze the image above."]


@prompt
def test_input_required_result_prompt(ctx: Context):
    """Asks first."""
    question = "What context should the prompt use?"
    return ctx.ask(question, form("context"), key="user_context").data.context


# The rest is for the TypeScript client, which checks formats in an output schema too.


class Reading(BaseModel):
    amount: Decimal
    taken: datetime
    hour: time
    note: str | None


@fixture
def structured_result() -> Reading:
    return Reading(amount=Decimal("2E-8"), taken=datetime(2026, 1, 2), hour=time(9), note=None)


@fixture
def linked_result():
    return ResourceLink(name="text", uri="test://static-text")


@tool
def greet(name: str) -> str:
    """Greet someone."""
    return f"Hello, {name}!"


@tool(background=True)
async def slow_compute(seconds: float = 0, label: str = "") -> str:
    """Take a while."""
    await asyncio.sleep(seconds)
    return f"Computed {label}."


@tool(background="required")
async def failing_job() -> str:
    """Fail on purpose."""
    await asyncio.sleep(1)
    raise ToolError("The job failed.")


@tool(background=True)
def protocol_error_job() -> str:
    """Crash."""
    raise RuntimeError("The job crashed.")


@tool(background=True)
def confirm_delete(ctx: Context, filename: str = "") -> str:
    """Ask before deleting."""
    return "Deleted." if ctx.ask(f"Delete {filename}?") else "Kept."


@tool(background=True)
def multi_input(ctx: Context) -> str:
    """Ask two things at once."""
    name, agreed = ctx.gather(lambda: ctx.ask("Who?", form("name")), lambda: ctx.ask("Go on?"))
    return f"{name.data.name}: {agreed.action}"


@tool(background="on_demand")
def test_tool_with_task(ctx: Context) -> str:
    """Ask for a name, and then go on in the background."""
    name = ctx.ask("What is your name?", form("name"), key="user_name").data.name
    ctx.defer()
    return f"Hello, {name}!"
