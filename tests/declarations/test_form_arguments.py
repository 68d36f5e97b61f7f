import base64
import datetime
import random

import pytest
from django import forms

from tests.site.desk.models import Note
from tests.support.http import text_of


class Booking(forms.Form):
    name = forms.CharField(max_length=10, label="Guest", help_text="As on the passport.")
    day = forms.DateField(widget=forms.SelectDateWidget)
    nights = forms.IntegerField(min_value=1, initial=2)
    meals = forms.MultipleChoiceField(choices=[("b", "Breakfast"), ("d", "Dinner")], required=False)
    at = forms.TimeField(input_formats=["%H:%M"], required=False)


class NoteForm(forms.ModelForm):
    class Meta:
        model = Note
        fields = ["text"]

    def __init__(self, *args, user, **kwargs):
        super().__init__(*args, **kwargs)
        self.fields["signature"] = forms.CharField(initial=user.email)


@pytest.fixture
def booked(registry):
    booked = []

    @registry.tool
    def book(form: Booking) -> None:
        booked.append(form.cleaned_data)

    return booked


def test_a_sole_forms_fields_are_the_arguments(mcp, booked):
    schema = mcp.list_tools()[0].input_schema
    assert schema["required"] == ["name", "day"]
    assert schema["properties"]["name"] == {
        "type": "string",
        "maxLength": 10,
        "description": "Guest. As on the passport.",
    }
    assert not mcp.call_tool("book", name="Ana", day="2027-02-03", meals='["d"]').is_error
    day = datetime.date(2027, 2, 3)
    assert booked == [{"name": "Ana", "day": day, "nights": 2, "meals": ["d"], "at": None}]


@pytest.mark.parametrize(
    ("arguments", "problem"),
    [
        ({"nights": 0}, "nights: Ensure this value"),
        ({"pets": 1}, "'pets': Unknown argument"),
        ({"at": "10:00:30"}, "at: The form is less precise"),
        ({"day": None}, "day: This field is required."),
    ],
)
def test_errors_come_back_by_field(mcp, booked, arguments, problem):
    result = mcp.call_tool("book", {"name": "Ana", "day": "2027-02-03", **arguments})
    assert problem in text_of(result) and not booked


def test_a_form_beside_other_arguments_gets_the_user(mcp, registry):
    @registry.tool
    def write(note: NoteForm, times: int = 1) -> str:
        return f"{note.save()} {note.cleaned_data['signature']}" * times

    assert text_of(mcp.call_tool("write", note={"text": "Hi"})) == "Hi clerk@example.com"
    assert text_of(mcp.call_tool("write", note={"text": "Hi", "signature": "C"})) == "Hi C"
    assert "note.text: This field is required." in text_of(mcp.call_tool("write", note={}))
    assert "Unknown argument" in text_of(mcp.call_tool("write", note={"text": "Hi", "x": 1}))


class Parcel(forms.Form):
    sheet = forms.FileField(required=False)
    lead = forms.DurationField(required=False)


@pytest.fixture
def sent(registry):
    sent = []

    @registry.tool
    def send(form: Parcel) -> None:
        sent.append(form.cleaned_data)

    return sent


def test_a_duration_is_read_as_a_functions_is(mcp, sent):
    assert "PT1H30M" in mcp.list_tools()[-1].input_schema["properties"]["lead"]["description"]
    assert "PT1H30M" in text_of(mcp.call_tool("send", lead="1:30"))
    for lead in ("P2W", "-PT0.000001S", 90):
        mcp.call_tool("send", lead=lead)
    assert [each["lead"].total_seconds() for each in sent] == [14 * 86400, -1e-6, 90]


def test_plain_words_are_taken_as_text_and_never_as_base64(mcp, sent):
    for words in ("Pack with care", "Test", "file", "one\ntwo", "TODO", "Hello123", "a/b-2026"):
        assert '"text"' in text_of(mcp.call_tool("send", sheet={"name": "a", "content": words}))
    assert mcp.call_tool("send", sheet={"name": "a", "text": "a", "content": "YQ=="}).is_error
    mcp.call_tool("send", sheet={"name": "a.txt", "text": " Café\r\n", "content": None})
    assert [each["sheet"].read() for each in sent] == [" Café\r\n".encode()]


def test_base64_is_taken_as_encoders_write_it(mcp, sent):
    data = random.Random(0).randbytes(100)
    for content in (
        base64.encodebytes(data).decode(),
        base64.urlsafe_b64encode(data).decode().rstrip("="),
        "data:image/png;base64," + base64.b64encode(data).decode(),
        "data:;base64,Test",
    ):
        mcp.call_tool("send", sheet={"name": "a.png", "content": content})
    assert [each["sheet"].read() for each in sent] == [data, data, data, b"M\xeb-"]


def test_a_form_for_a_stored_row_neither_drops_a_blank_nor_alters_what_is_left_out(
    mcp, registry, db
):
    note = Note.objects.create(text=" Spaced ")

    class Edit(forms.ModelForm):
        due = forms.DateField(required=False, initial=datetime.date(2027, 1, 1))

        class Meta:
            model, fields = Note, ["text"]

        def __init__(self, **kwargs):
            super().__init__(instance=Note.objects.get(pk=note.pk), **kwargs)

    @registry.tool
    def edit(form: Edit) -> None:
        form.save()

    assert "due: A blank is ambiguous" in text_of(mcp.call_tool("edit", due=""))
    assert not mcp.call_tool("edit", due=None).is_error
    assert Note.objects.get(pk=note.pk).text == " Spaced "
