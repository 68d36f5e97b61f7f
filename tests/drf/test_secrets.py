"""Credentials in views and registered models. These models borrow the table of tickets."""

import json

import django_filters
import pytest
from django.contrib.sessions.models import Session
from django.core.exceptions import ImproperlyConfigured
from django.db import models
from django.urls import include, path
from django_filters.rest_framework import DjangoFilterBackend
from rest_framework import filters, generics, routers, serializers, views, viewsets
from rest_framework.decorators import action
from rest_framework.response import Response

from mcp_tools.drf import register_api, register_model
from mcp_tools.models import ToolCall
from mcp_tools.secrets.masking import MASK
from tests.drf.test_awkward_views import at
from tests.drf.test_permissions import Who
from tests.drf.test_viewsets import listed, value
from tests.drf.test_whole_api import Named
from tests.site.desk.models import Member, Note, Ticket
from tests.support.http import text_of

KEY = "live-4f9a2c7e1b"


class Gateway(models.Model):
    host = models.CharField(max_length=20, db_column="team")
    api_key = models.CharField(max_length=60, db_column="title")

    class Meta:
        app_label, db_table, managed = "borrowed", "desk_ticket", False

    def __str__(self):
        return self.host


class GatewaySerializer(serializers.ModelSerializer):
    class Meta:
        model, fields = Gateway, ["id", "host", "api_key"]


class GatewayFilter(django_filters.FilterSet):
    starts = django_filters.CharFilter("api_key", "startswith")
    like = django_filters.CharFilter(
        method=lambda rows, _, text: rows.filter(api_key__contains=text)
    )
    sort = django_filters.OrderingFilter(fields={"api_key": "secret", "host": "host"})

    class Meta:
        model, fields = Gateway, ["host", "api_key"]


class Gateways(viewsets.ModelViewSet):
    queryset, serializer_class = Gateway.objects.exclude(api_key=""), GatewaySerializer
    filter_backends = [DjangoFilterBackend, filters.SearchFilter, filters.OrderingFilter]
    filterset_class, search_fields = GatewayFilter, ["host", "^api_key"]


def routed(viewset, name="gateway"):
    (router := routers.SimpleRouter()).register(name, viewset, name)
    return path("api/", include(router.urls))


@pytest.fixture
def gateway(mcp, boss):
    mcp.user = boss
    return Ticket.objects.create(owner=boss, team="pay.example", title=KEY).pk


def test_a_credential_model_gets_no_tools(serve, registry):
    class Own(generics.ListAPIView):
        def get_queryset(self):
            return Session.objects.filter(session_data=self.request.user.email)

    declared = generics.ListAPIView.as_view(queryset=Session.objects.all(), serializer_class=Named)
    serve(at(Own, serializer_class=Named), path("api/all/", declared))
    assert registry.tools == {}
    with pytest.raises(ImproperlyConfigured, match="its rows are credentials"):
        register_model(Session, ["expire_date"], registry=registry)


def test_a_view_whose_name_says_credential_starts_switched_off(site, registry, mcp):
    class Account(viewsets.ViewSet):
        def list(self, request):
            return Response([])

        @action(detail=False, url_name="new")
        def reset_password(self, request):
            return Response([])

    site(
        at(type("TOTPView", (Who,), {})),
        path("api/a/", Who.as_view(), name="api-token"),
        path("api/b/", Who.as_view(), name="token-check"),
        routed(Account, "account"),
    )
    register_api("api/", writes=True, options={"get_*_check": {"enabled": True}}, registry=registry)
    assert set(listed(mcp)) == {"list_account", "get_token_check"} and len(registry.tools) == 8


@pytest.mark.parametrize(
    "arguments",
    [
        {"api_key": KEY},
        {"starts": "l"},
        {"like": "4f"},
        {"sort": ["secret"]},
        {"ordering": "-api_key"},
    ],
)
def test_a_secret_is_no_column_of_an_api(serve, mcp, gateway, arguments):
    serve(routed(Gateways))
    assert "A secret cannot be" in text_of(mcp.call_tool("list_gateway", arguments))


def test_its_other_columns_still_are(serve, mcp, gateway):
    serve(routed(Gateways))
    assert not {"api_key", "starts"} & listed(mcp)["list_gateway"].input_schema["properties"].keys()
    assert value(mcp.call_tool("list_gateway", search="live")) == []
    assert len(value(mcp.call_tool("list_gateway", search="pay", ordering="host"))) == 1
    assert "api_key" not in text_of(mcp.call_tool("list_gateway", ordering="nothing"))


def test_a_secret_is_no_column_of_a_model(registry, mcp, gateway):
    register_model(Gateway, ["host", "api_key"], registry=registry)
    assert value(mcp.call_tool("list_gateway", search="live"))["count"] == 0
    assert "one of: id, host." in text_of(mcp.call_tool("list_gateway", ordering="api_key"))
    with pytest.raises(ImproperlyConfigured, match="'owner__password' is a secret"):
        register_model(Ticket, ["title"], search_fields=["owner__password"], registry=registry)


@pytest.mark.parametrize("source", ["api", "model"])
@pytest.mark.parametrize("verb", ["update", "partial_update"])
def test_a_mask_that_is_sent_back_keeps_the_value(serve, registry, mcp, gateway, source, verb):
    if source == "api":
        serve(routed(Gateways))
    else:
        register_model(Gateway, ["host", "api_key"], actions=[verb, "create"], registry=registry)
    value(mcp.call_tool(f"{verb}_gateway", id=gateway, host="new", api_key=MASK))
    assert mcp.call_tool(f"{verb}_gateway", id=gateway, host="x", api_key=f"{MASK}z").is_error
    assert "cannot fill in" in text_of(mcp.call_tool("create_gateway", host="x", api_key=MASK))
    assert list(Gateway.objects.values_list("host", "api_key")) == [("new", KEY)]
    value(mcp.call_tool(f"{verb}_gateway", id=gateway, host="new", api_key="replaced-77"))
    assert Gateway.objects.get().api_key == "replaced-77"
    assert "replaced-77" not in str(list(ToolCall.objects.values()))


def test_a_stored_password_is_not_hashed_again(serve, mcp, clerk):
    class Account(serializers.ModelSerializer):
        class Meta:
            model, fields = Member, ["team", "password"]

        def update(self, member, values):
            if password := values.pop("password", None):
                member.set_password(password)
            return super().update(member, values)

    class Me(generics.UpdateAPIView):
        serializer_class = Account

        def get_object(self):
            return self.request.user

    serve(at(Me))
    value(mcp.call_tool("put_it", team="blue", password=MASK))
    clerk.refresh_from_db()
    assert clerk.team == "blue" and clerk.check_password("clerk")


def test_a_view_that_would_lose_the_value_is_refused(serve, mcp, gateway):
    class Clears(Gateways):
        def perform_update(self, serializer):
            serializer.save(api_key=serializer.validated_data.get("api_key", "none"))

    serve(routed(Clears))
    assert "not keep" in text_of(
        mcp.call_tool("update_gateway", id=gateway, host="x", api_key=MASK)
    )
    assert Gateway.objects.get().api_key == KEY


def test_a_plain_view_is_given_the_stored_value(serve, mcp, gateway):
    class Plain(views.APIView):
        def get_object(self, pk):
            return Gateway.objects.get(pk=pk)

        def put(self, request, pk):
            serializer = GatewaySerializer(self.get_object(pk), data=request.data)
            serializer.is_valid(raise_exception=True)
            return Response(serializer.save().host)

    serve(path("api/<int:pk>/", Plain.as_view(), name="it"))
    assert value(mcp.call_tool("put_it", id=gateway, host="new", api_key=MASK)) == "new"
    assert Gateway.objects.get().api_key == KEY


A, B = {"host": "a", "token": "aaaa1111"}, {"host": "b", "token": "bbbb2222"}


@pytest.mark.parametrize(
    "sent, stored",
    [
        ([A | {"token": MASK}, B | {"token": MASK}], [A, B]),
        ([B | {"token": MASK}, A | {"token": MASK}], [B, A]),
        ([B | {"token": MASK}], [B]),
        ([{"host": "c", "token": MASK}, B | {"token": f"bb{MASK}"}], [A | {"host": "c"}, B]),
        ([{"host": "c", "token": MASK}], None),
    ],
)
def test_a_mask_inside_json_keeps_its_own_value(serve, mcp, sent, stored):
    class Settings(serializers.Serializer):
        servers = serializers.JSONField()

        def to_representation(self, note):
            return {"servers": json.loads(note.text)}

        def update(self, note, values):
            note.text = json.dumps(values["servers"])
            note.save()
            return note

    note = Note.objects.create(text=json.dumps([A, B]))
    view = generics.UpdateAPIView.as_view(queryset=Note.objects.all(), serializer_class=Settings)
    serve(path("api/<int:pk>/", view, name="it"))
    assert mcp.call_tool("patch_it", id=note.pk, servers=sent).is_error is (stored is None)
    assert json.loads(Note.objects.get().text) == (stored or [A, B])
