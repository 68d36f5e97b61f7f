"""Reading a page's forms, and filling them in as a browser would."""

import pytest
from django import forms

from mcp_tools.exceptions import InvalidArguments
from mcp_tools.schemas.errors import Misfit
from mcp_tools.sources.html_forms import read_forms


def form_in(html):
    return read_forms(html, "/shop/1/?tab=2")[0]


def posted(html, values=None, button=None):
    form = form_in(html)
    return dict(form.fill(values or {}, form.button(button)).data.lists())


class Order(forms.Form):
    name = forms.CharField(label="Customer", help_text="In full.", initial="Ada", max_length=9)
    note = forms.CharField(widget=forms.Textarea, initial="\none\ntwo", strip=False)
    size = forms.ChoiceField(choices=[("s", "Small"), ("l", "Large")])
    ship = forms.ChoiceField(choices=[(1, "Post"), (2, "Van")], widget=forms.RadioSelect)
    tags = forms.MultipleChoiceField(
        choices=[("a", "Red"), ("b", "Blue")], widget=forms.CheckboxSelectMultiple, initial=["b"]
    )
    gift = forms.BooleanField(required=False, initial=True)
    code = forms.CharField(disabled=True, initial="X")
    step = forms.CharField(widget=forms.HiddenInput, initial="1")


ORDER = f"<form method=post>{Order()}<button>Save</button></form>"


def test_fields_are_described_with_their_labels_values_and_choices():
    fields = {each.pop("name"): each for each in form_in(ORDER).describe()["fields"]}
    assert list(fields) == ["name", "note", "size", "ship", "tags", "gift", "code"]
    assert fields["name"] == {
        "label": "Customer",
        "value": "Ada",
        "required": True,
        "help": "In full.",
        "maxlength": "9",
    }
    assert fields["ship"] == {"choices": {"1": "Post", "2": "Van"}, "required": True}
    assert fields["gift"] == {"type": "checkbox", "value": True}


def test_what_is_left_out_is_submitted_as_the_page_has_it():
    assert posted(ORDER) == {
        "step": ["1"],
        "name": ["Ada"],
        "note": ["\none\ntwo"],
        "size": ["s"],
        "tags": ["b"],
        "gift": ["on"],
    }
    assert posted("<form><textarea name=a>\n1\r\n2</textarea>") == {"a": ["1\r\n2"]}


@pytest.mark.parametrize(
    ("name", "value", "expected"),
    [
        ("size", " LARGE ", ["l"]),
        ("ship", 2, ["2"]),
        ("ship", "van", ["2"]),
        ("tags", ["Red", "b"], ["a", "b"]),
        ("tags", '["Red"]', ["a"]),
        ("tags", [], None),
        ("gift", False, None),
        ("gift", "false", None),
        ("name", 12, ["12"]),
        ("name", None, [""]),
        ("code", "X", None),
    ],
)
def test_a_value_is_taken_as_clients_send_it(name, value, expected):
    assert posted(ORDER, {name: value}).get(name) == expected


@pytest.mark.parametrize(
    ("name", "value", "problem"),
    [
        ("size", "Huge", "s = Small; l = Large"),
        ("size", None, "must be chosen"),
        ("gift", "perhaps", "true or false"),
        ("name", "a\nb", "one line"),
        ("name", ["a"], "single value"),
        ("code", "Y", "read-only"),
        ("step", "2", "Unknown argument"),
        ("price", 1, "Valid ones: name, note"),
    ],
)
def test_what_a_person_could_not_enter_is_refused(name, value, problem):
    with pytest.raises(InvalidArguments, match=problem):
        posted(ORDER, {name: value})


@pytest.mark.parametrize(
    ("kind", "plain", "unclear"),
    [
        ("date", "2026-03-04", "04/03/2026"),
        ("datetime-local", "2026-03-04 09:30", "2026-03-04T09:30Z"),
        ("time", "21:30", "9:30 pm"),
        ("number", "1234.5", "1,234"),
    ],
)
def test_a_typed_control_takes_only_what_a_browser_would_send(kind, plain, unclear):
    html = f"<form><input type={kind} name=a>"
    assert posted(html, {"a": f" {plain} "}) == {"a": [plain]}
    with pytest.raises(InvalidArguments, match="a: Use "):
        posted(html, {"a": unclear})


def test_disabled_controls_are_neither_submitted_nor_offered():
    html = """<form><fieldset disabled><input name=a value=1></fieldset>
    <select name=b><option disabled>x<option>y</select>
    <input type=radio name=c value=1 disabled><input type=radio name=c value=2>"""
    assert posted(html, {"c": 2}) == {"b": ["y"], "c": ["2"]}
    for values in ({"a": "2"}, {"b": "x"}, {"c": 1}):
        with pytest.raises(InvalidArguments):
            posted(html, values)


def test_a_control_belongs_to_the_form_that_it_names():
    html = """<form id=f method=post action="save/"><input name=other form=g></form>
    <input name=a value=1 form=f><button form=f name=go value=1>Save</button>
    <button form=f formaction="../x/?y=1" formmethod=get><i title="Look"></i></button>"""
    form = form_in(html)
    save, look = (form.fill({}, form.button(each)) for each in ("save", "Look"))
    assert (save.method, save.url, save.data.urlencode()) == ("POST", "/shop/1/save/", "a=1&go=1")
    assert (look.method, look.url, look.data.urlencode()) == ("GET", "/shop/x/?y=1", "a=1")
    with pytest.raises(Misfit, match="which button"):
        form.button()


def test_a_form_between_the_rows_of_a_table_keeps_its_controls():
    assert posted("<table><tr><form><td><input name=a value=1></td></form></tr></table>") == {
        "a": ["1"]
    }


def test_buttons_with_one_label_are_told_apart():
    html = "<form><button name=drop value=1>Drop</button><button name=drop value=2>Drop</button>"
    assert form_in(html).describe()["buttons"] == ["Drop (drop=1)", "Drop (drop=2)"]
    assert posted(html, button="Drop (drop=2)") == {"drop": ["2"]}


class Line(forms.Form):
    item = forms.CharField()
    count = forms.IntegerField(initial=1)


@pytest.mark.parametrize(
    "holder", ["<div>{}</div>", "<template>{}</template>", "<script type=text/html>{}</script>"]
)
def test_rows_are_added_from_the_empty_row_of_a_formset(holder):
    lines = forms.formset_factory(Line, extra=0, max_num=3)
    shown = lines(initial=[{"item": "Tea"}])
    html = f"<form method=post>{shown}{holder.format(shown.empty_form)}</form>"
    form = form_in(html)
    assert form.describe()["new_rows"][0]["next"] == 1
    bound = lines(form.fill({"form-1-item": "Jam", "form-2-item": "Oil", "form-2-count": 4}).data)
    assert [tuple(row.values()) for row in bound.cleaned_data] == [
        ("Tea", 1),
        ("Jam", 1),
        ("Oil", 4),
    ]
    with pytest.raises(InvalidArguments, match="from 1, with no gap"):
        form.fill({"form-2-item": "Oil"})
    with pytest.raises(InvalidArguments, match="At most 3"):
        form.fill({f"form-{number}-item": "Oil" for number in (1, 2, 3)})


def test_a_file_is_sent_only_by_a_form_that_can():
    values = {"scan": {"name": "a.txt", "text": "Hello"}}
    html = "<form method=post enctype=multipart/form-data><input type=file name=scan>"
    assert form_in(html).fill(values).files["scan"].read() == b"Hello"
    with pytest.raises(InvalidArguments, match="does not send files"):
        form_in("<form method=post><input type=file name=scan>").fill(values)
