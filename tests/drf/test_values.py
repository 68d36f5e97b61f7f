"""What a serializer's fields publish, and what they are given."""

import json
import math
import re
from datetime import UTC

import pytest
from django.core.validators import RegexValidator
from django.http import HttpResponse
from mcp_types import ToolAnnotations
from rest_framework import serializers as s
from rest_framework import viewsets
from rest_framework.response import Response

from mcp_tools.drf import register_viewset
from tests.support.http import text_of


@pytest.fixture(params=["viewset", "argument"])
def send(request, registry, mcp):
    """Send one field's value. Gives its schema, and what the serializer made of the value."""

    def send(field, value):
        inner = type("Inner", (s.Serializer,), {"value": field})
        outer = type("Outer", (s.Serializer,), {"rows": inner(many=True)})

        def shown(serializer):
            serializer.is_valid(raise_exception=True)
            return f"<{serializer.validated_data['rows'][0].get('value', 'left out')}>"

        class View(viewsets.GenericViewSet):
            serializer_class = outer

            def create(self, request):
                return HttpResponse(shown(self.get_serializer(data=request.data)))

        def create_it(data: outer):
            return shown(data)

        registry.tools.clear()
        if request.param == "viewset":
            register_viewset(View, "it", registry=registry)
        else:
            registry.tool(create_it)
        schema = mcp.request("tools/list")["tools"][0]["inputSchema"]
        assert "x-" not in json.dumps(schema, allow_nan=False)
        rows = [{"value": value}] if isinstance(value, str) else f'[{{"value": {value[0]}}}]'
        text = text_of(mcp.call_tool("create_it", rows=rows))
        return schema["properties"]["rows"]["items"]["properties"]["value"], text

    return send


# A value in a list is JSON text.
@pytest.mark.parametrize(
    "field, value, received",
    [
        (s.DecimalField(30, 2), ["12345678901234567.89"], "<12345678901234567.89>"),
        (s.DecimalField(30, 2, allow_null=True), "null", "<None>"),
        (s.DateField(input_formats=["%Y%m%d"]), "20260301", "<2026-03-01>"),
        (s.DateField(input_formats=["%Y%m%d"]), ["20260301"], "<2026-03-01>"),
        (s.DateField(input_formats=["iso-8601", "%d.%m.%Y"]), "01.03.2026", "<2026-03-01>"),
        (s.DateField(input_formats=["%d/%m/%Y"], required=False), "", "<left out>"),
        (s.TimeField(input_formats=["%H%M"]), "0930", "<09:30:00>"),
        (s.DateTimeField(input_formats=["%Y-%m-%d %H:%M"]), "2026-07-01 09:00", "09:00:00+01:00>"),
        (s.DateTimeField(default_timezone=UTC), "2026-07-01 09:00", "09:00:00+00:00>"),
        (s.FloatField(default=math.inf), "NaN", "number"),
        (s.FloatField(), ["true"], "not true or false"),
        (s.ListField(child=s.FloatField()), ['["inf"]'], "number"),
        (s.SlugField(allow_blank=True, required=False), "", "<>"),
        (s.JSONField(), ['{"a": 1}'], "<{'a': 1}>"),
        (s.JSONField(), '{"a": 1}', '<{"a": 1}>'),
    ],
)
def test_a_value_is_applied_or_refused(send, field, value, received):
    assert received in send(field, value)[1]


def test_a_format_of_the_fields_own_is_published_in_place_of_iso(send, settings):
    settings.REST_FRAMEWORK = {"DATE_INPUT_FORMATS": ["%d/%m/%Y"]}
    published = {"type": "string", "description": "Write it as DD/MM/YYYY."}
    assert send(s.DateField(), "01/03/2026") == (published, "<2026-03-01>")


def test_a_json_field_publishes_its_types(send):
    members = send(s.JSONField(allow_null=True), "a")[0]["anyOf"]
    types = ["object", "array", "string", "number", "boolean", "null"]
    assert [each["type"] for each in members] == types


@pytest.mark.parametrize(
    "validator, pattern, words",
    [
        (RegexValidator(r"\A[a-z]+\-?\Z"), "^[a-z]+-?$", None),
        (RegexValidator("[0-9]", inverse_match=True), None, "Must not match"),
        (RegexValidator("^ABC$", flags=re.I), None, "(?i)^ABC$"),
        (RegexValidator(r"^\w+$"), None, r"^\w+$"),
    ],
)
def test_a_pattern_is_published_only_where_it_means_the_same(send, validator, pattern, words):
    schema, received = send(s.CharField(validators=[validator]), "abc")
    assert (schema.get("pattern"), received) == (pattern, "<abc>")
    assert words is None or words in schema["description"]


class Reports(viewsets.ViewSet):
    def list(self, request):
        """List them.

        Args:
            owner: Whose.
        """
        return Response([request.query_params["owner"]])

    def retrieve(self, request, pk):
        headers = {"Content-Disposition": 'attachment; filename="report.csv"'}
        return HttpResponse("a" * int(pk), "text/csv", headers=headers)


def test_a_viewset_keeps_its_text_and_gives_files(registry, mcp, client):
    actions = {"list": {"annotations": ToolAnnotations(title="All")}, "retrieve": {}}
    register_viewset(Reports, "report", actions, registry=registry)
    listing = mcp.list_tools()[0]
    assert "owner: Whose." in listing.description and listing.annotations.title == "All"
    assert mcp.call_tool("list_report", owner="null").structured_content == {"result": ["null"]}
    small = mcp.call_tool("retrieve_report", id=2).content[0].resource
    assert (small.uri, small.text) == ("file:///report.csv", "aa")
    link = mcp.call_tool("retrieve_report", id=200_000).content[0]
    assert client.get(link.uri).getvalue() == b"a" * 200_000
