import datetime
import inspect
import re
import uuid
from decimal import Decimal
from types import SimpleNamespace

import pytest
from drf_spectacular.drainage import GENERATOR_STATS
from drf_spectacular.openapi import AutoSchema
from drf_spectacular.settings import patched_settings
from drf_spectacular.utils import OpenApiParameter, extend_schema, extend_schema_view
from jsonschema import Draft202012Validator as Validator
from rest_framework import mixins, viewsets
from rest_framework import serializers as s
from rest_framework.decorators import action
from rest_framework.response import Response

from mcp_tools.drf import register_viewset
from mcp_tools.drf.openapi import Inspector
from tests.site.desk import api
from tests.site.desk.models import Note, Tag, Ticket
from tests.support.http import text_of

TAG = Tag(pk=1, name="a")
FILES = [Ticket(attachment="a.png").attachment, Ticket().attachment]
# Each field, and stored values for it, among them some that it would refuse as input.
FIELDS = [
    (s.BooleanField(), [True, 0]),
    (s.CharField(min_length=2, max_length=3), ["", "too long", 5]),
    (s.ChoiceField([1, 2]), [1, "", "retired"]),
    (s.DateField(), [datetime.date(2026, 1, 2), ""]),
    (s.DateField(format="%d/%m"), [datetime.date(2026, 1, 2)]),
    (s.DateTimeField(), [datetime.datetime(2026, 1, 2)]),
    (s.DecimalField(4, 2), [Decimal("1.5")]),
    (s.DecimalField(4, 2, coerce_to_string=False, max_value=Decimal(1)), [Decimal("1.5")]),
    (s.DictField(child=s.IntegerField()), [{"a": 1, "b": None}]),
    (s.DurationField(), [datetime.timedelta(1)]),
    (s.EmailField(), ["", "not an address"]),
    (s.FileField(), FILES),
    (s.FilePathField(".", match="^$"), ["anywhere"]),
    (s.FloatField(min_value=5), [1]),
    (s.HStoreField(), [{"a": None}]),
    (s.HyperlinkedRelatedField("ticket-detail", read_only=True), [Ticket(pk=1)]),
    (s.ImageField(), FILES),
    (s.IntegerField(max_value=1), [5]),
    (s.IPAddressField(), ["", "::1"]),
    (s.JSONField(), [[1], "x", {}]),
    (s.ListField(child=s.CharField(), min_length=3), [[], [None]]),
    (s.ModelField(Note._meta.get_field("text")), [""]),
    (s.MultipleChoiceField(choices=["a"]), [["a", "b"], []]),
    (s.PrimaryKeyRelatedField(queryset=Tag.objects.all()), [TAG]),
    (s.PrimaryKeyRelatedField(queryset=Tag.objects.all(), many=True), [[TAG], []]),
    (s.ReadOnlyField(), [1, [], "x"]),
    (s.RegexField("^a$"), ["b"]),
    (s.SerializerMethodField(), [1, {}]),
    (s.SlugField(), ["", "a b"]),
    (s.SlugRelatedField("pk", queryset=Tag.objects.all()), [TAG]),
    (s.StringRelatedField(), [TAG]),
    (s.TimeField(), [datetime.time(9)]),
    (s.URLField(), [""]),
    (s.UUIDField(), [uuid.uuid4()]),
    (s.UUIDField(format="int"), [uuid.uuid4()]),
    (api.TagSerializer(), [TAG]),
    (api.TagSerializer(many=True), [[TAG], []]),
]
if hasattr(s, "BigIntegerField"):  # New in DRF 3.17.
    FIELDS += [(s.BigIntegerField(), [2**60]), (s.BigIntegerField(coerce_to_string=True), [2**60])]


def test_the_table_has_every_standard_field():
    standard = {k for k in vars(s).values() if isinstance(k, type) and k.__name__.endswith("Field")}
    untested = standard - {type(field) for field, _ in FIELDS}
    names = {kind.__name__ for kind in untested if issubclass(kind, s.Field)}
    assert names == {"Field", "RelatedField", "HiddenField", "HyperlinkedIdentityField"}


@pytest.mark.parametrize("field, values", FIELDS, ids=[type(field).__name__ for field, _ in FIELDS])
@pytest.mark.parametrize("openapi", ["3.0.3", "3.1.0"])
def test_real_output_satisfies_the_published_schema(registry, mcp, field, values, openapi):
    stored = [*values, None]

    class Holder(s.Serializer):
        value = field
        link = s.HyperlinkedIdentityField("ticket-detail")
        hidden = s.HiddenField(default=1)

        def get_value(self, holder=None) -> str:  # Wrong, as such hints can be.
            return holder.value

    class Holders(mixins.RetrieveModelMixin, mixins.CreateModelMixin, viewsets.GenericViewSet):
        serializer_class = Holder

        def get_object(self):
            value = stored[int(self.kwargs["pk"])]
            return SimpleNamespace(pk=1, value=value, text=value)

    register_viewset(Holders, "holder", registry=registry)
    with patched_settings({"OAS_VERSION": openapi, "COMPONENT_SPLIT_REQUEST": openapi > "3.1"}):
        create, *_, retrieve = mcp.list_tools()
    Validator.check_schema(create.input_schema)
    validator = Validator(retrieve.output_schema, format_checker=Validator.FORMAT_CHECKER)
    assert set(retrieve.output_schema["properties"]) == {"value", "link"}
    for index in range(len(stored)):
        validator.validate(mcp.call_tool("retrieve_holder", id=index).structured_content)
    assert not GENERATOR_STATS


@pytest.mark.parametrize(
    "default", ["drf_spectacular.openapi.AutoSchema", "rest_framework.schemas.openapi.AutoSchema"]
)
def test_extend_schema_is_honoured_whether_or_not_the_project_uses_spectacular(
    registry, mcp, settings, default
):
    settings.REST_FRAMEWORK = {"DEFAULT_SCHEMA_CLASS": default}

    @extend_schema(parameters=[OpenApiParameter("lang", enum=["en", "pt"])])
    @extend_schema_view(list=extend_schema(description="Every tag."))
    class Tags(api.TagViewSet):
        @extend_schema(request=api.RenameSerializer(many=True), responses={201: api.TagSerializer})
        @action(detail=False, methods=["post"])
        def join(self, request):
            name = "".join(part["prefix"] for part in request.data) + request.query_params["lang"]
            return Response(api.TagSerializer(Tag.objects.create(name=name)).data, 201)

        @extend_schema(request=None, responses=api.TagSerializer)
        @action(detail=False, methods=["post"])
        def lie(self, request):
            return Response({"name": Tag.objects.create(name="lie").pk})

    register_viewset(Tags, actions=["list", "join", "lie"], registry=registry)
    join, _, listing = mcp.list_tools()
    assert listing.description == "Every tag." and listing.input_schema["properties"]["lang"][
        "enum"
    ] == ["en", "pt"]
    assert join.input_schema["properties"]["data"]["items"]["required"] == ["prefix"]
    assert set(join.output_schema["properties"]) == {"name"}
    assert mcp.call_tool("join_tag", data=[{"prefix": "a"}], lang="pt").structured_content == {
        "name": "apt"
    }
    assert "reference" in text_of(mcp.call_tool("lie_tag")) and Tag.objects.count() == 1


def test_nested_serializers_keep_their_shape_even_with_the_same_name(registry, mcp):
    one = type(
        "Part", (s.Serializer,), {"a": s.IntegerField(), "id": s.IntegerField(read_only=True)}
    )
    two = type("Part", (s.Serializer,), {"b": s.CharField(style={"input_type": "password"})})

    class Whole(s.Serializer):
        first = one(allow_null=True, help_text="Optional.")
        second = two(many=True)

    @registry.tool
    def build(data: Whole): ...

    first, second = mcp.list_tools()[0].input_schema["properties"].values()
    assert (first["type"], list(first["properties"]), first["description"]) == (
        ["object", "null"],
        ["a"],
        "Optional.",
    )
    assert second["items"]["properties"]["b"]["format"] == "password"


def test_spectacular_still_has_the_private_methods_that_are_used():
    source = inspect.getsource(Inspector)
    used = set(re.findall(r"(?:def |self\.)(_[a-z]\w+)", source))
    assert "_get_parameters" in used and used <= set(dir(AutoSchema))
