"""What a tool that is made from the site may return."""

import gzip
import io
import json
import uuid
import zipfile

import jsonschema
import pytest
from django.contrib.auth.hashers import make_password
from django.core.cache import cache
from django.db import connection
from django.db.models import Case, F, OuterRef, Subquery, Value, When
from django.db.models.functions import Upper
from django.http import HttpResponse
from django.test.utils import CaptureQueriesContext
from rest_framework import exceptions, serializers, viewsets

from mcp_tools.drf import register_model, register_viewset
from mcp_tools.models import AccessToken, ToolCall
from mcp_tools.secrets.masking import mask_text, unmasked
from tests.secrets.conftest import KEY, MASK
from tests.secrets.models import AccessKey, Gateway, Setting, ShareLink, Webhook
from tests.support.http import text_of

rows = Gateway.objects


@pytest.fixture
def gateway(tables, db):
    return rows.create(api_key=KEY)


def data(result):
    assert not result.is_error, text_of(result)
    assert json.loads(text_of(result)) == result.structured_content
    return result.structured_content


def download(content, kind="application/octet-stream", name="rows"):
    disposition = {"Content-Disposition": f'attachment; filename="{name}"'}
    return HttpResponse(content, kind, headers=disposition)


def raw(sql):
    with connection.cursor() as cursor:
        cursor.execute(sql)
        return cursor.fetchone()[-1]


def test_values_are_masked_by_key_at_any_depth(call):
    secret = {
        "auth_token": "abc",
        "hooks": [{"headers": {"Authorization": "Bearer x", "X-Api-Key": "y", "Accept": "*/*"}}],
        "passwords": ["one", "two"],
        "otp": 481516,
        "settings": [{"name": "smtpPassword", "value": "z"}, {"name": "port", "value": "25"}],
    }
    assert data(call(lambda request: secret)) == {
        "auth_token": MASK,
        "hooks": [{"headers": {"Authorization": MASK, "X-Api-Key": MASK, "Accept": "*/*"}}],
        "passwords": [MASK, MASK],
        "otp": MASK,
        "settings": [{"name": "smtpPassword", "value": MASK}, {"name": "port", "value": "25"}],
    }


def test_what_only_sounds_secret_is_shown(call, gateway):
    plain = {
        **dict.fromkeys(["sort_key", "key", "keywords", "secretary", "token_type"], "some text"),
        "token_count": 123456,
        "max_tokens": 4096,
        "next_page_token": "abcdef123456",
        "password": "",
        "token": None,
        "has_password": "Yes",
        "secret": True,
        "last_token": "2026-07-01T09:30:00Z",
        "repository": "ssh://git@example.com/shop",
    }
    assert data(call(lambda request: plain)) == plain
    shown = data(call(lambda request: rows.values().get()))
    assert [name for name, value in shown.items() if value == MASK] == ["api_key"]


def test_what_stands_under_a_secret_key_is_masked_elsewhere_too(call):
    answer = {"url": "otpauth://totp/ada?secret=JBSWY3DPEHPK3PXP", "secret": "JBSWY3DPEHPK3PXP"}
    assert data(call(lambda request: answer))["url"] == f"otpauth://totp/ada?secret={MASK}"
    assert data(call(lambda request: answer, only=["url"])) == {
        "url": f"otpauth://totp/ada?secret={MASK}"
    }


def test_json_inside_text_is_masked_by_key(call):
    config = json.dumps({"region": "eu", "service_key": "a1b2c3d4"})
    shown = data(call(lambda request: {"config": config}))
    assert json.loads(shown["config"]) == {"region": "eu", "service_key": MASK}


@pytest.mark.parametrize(
    "text",
    [
        '{{"to": "ops", "api_key": "{}…',
        "{{'token': '{}', 'sort_key': 'by-date-2026'}}",
        "Accept: text/html\nAuthorization: Bearer {}",
        "https://maps.example/?zoom=12345678&access_token={}&X-Amz-Credential=AKIA12345678",
        "Authorization: Bearer\r\n {}",
        "secrets:\n  region_eu1: on\n  password: >-\n    {}",
        "Password: unchanged. Secret: patience. token={}",
    ],
)
def test_a_named_secret_inside_other_text_is_masked(call, text):
    assert data(call(lambda request: {"note": text.format(KEY)})) == {"note": text.format(MASK)}


def test_a_stored_header_is_masked_whatever_service_named_it(call):
    names = ["X-Gotify-Key", "x-functions-key", "Ocp-Apim-Subscription-Key", "X-Auth", "Cookie"]
    plain = {"cookie": "Ginger", "sort-key": "name", "X-Api-Version": "2", "X-Key-Id": "7"}
    shown = data(call(lambda request: {**dict.fromkeys(names, f"id={KEY}"), **plain}))
    assert shown == {**dict.fromkeys(names, MASK), **plain}


def test_a_header_as_a_pair_is_masked(call):
    shown = data(
        call(lambda request: {"sent": [["X-Api-Key", KEY]], "of": ["password", "username"]})
    )
    assert shown == {"sent": [["X-Api-Key", MASK]], "of": ["password", "username"]}


def test_a_webhooks_address_is_known_by_its_shape(call):
    hooks = {
        "https://hooks.slack.com/services/T0AB12CD3/B0AB12CD3/{}": "xKqPzRwLmNvTbYcHdJfGsAeU",
        "https://discord.com/api/webhooks/1234567890123456789/{}?wait=1": "aB3-xY_9" * 8,
        "Post to https://chat.example:8065/hooks/{}.": "k3j9x8w7q6p5n4m3b2v1c0z9ya",
        "https://a.webhook.office.com/webhookb2/a@b/IncomingWebhook/{}/c": "0f" * 16,
        "https://chat.example/hooks/{}…": "k3j9x8w7q6",
    }
    plain = [
        f"https://shop.example/api/webhooks/{uuid.uuid4()}/",
        "https://docs.example/webhooks/Getting-Started-With-Webhooks",
        "https://docs.example/hooks/using-hooks-in-version-19",
        f"https://git.example/commit/{'0f' * 20}",
    ]
    sent = [url.format(code) for url, code in hooks.items()]
    expected = [url.format(MASK) for url in hooks]
    assert data(call(lambda request: {"all": sent + plain})) == {"all": expected + plain}
    assert list(map(mask_text, sent + plain)) == expected + plain


def test_the_log_masks_a_header_that_is_folded():
    assert mask_text("Authorization: Bearer\n abc\nTo: me") == f"Authorization: {MASK}\nTo: me"
    assert mask_text(" Cookie: a=b\n Accept: */*") == f" Cookie: {MASK}\n Accept: */*"


@pytest.fixture
def options(tables, db):
    values = {"MOTD": "Welcome", "SMTP_PASSWORD": "tulip", "ALLOW_TOKEN": "true", "DARK": "true"}
    Setting.objects.bulk_create(Setting(key=key, value=value) for key, value in values.items())
    return list(values)


@pytest.mark.parametrize(
    "load",
    [
        lambda key: Setting.objects.only("value").get(key=key).value,
        lambda key: Setting.objects.values_list("value", flat=True).get(key=key),
        lambda key: {each.key: each.value for each in Setting.objects.all()}[key],
    ],
)
def test_a_setting_is_secret_if_its_key_says_so(call, options, load):
    shown = data(call(lambda request: {"note": " ".join(map(load, options))}))
    assert shown == {"note": f"Welcome {MASK} true true"}


def test_a_secret_setting_cannot_be_selected_without_its_key(registry, mcp, options):
    mcp.user.is_superuser = True
    mcp.user.save()
    register_model(Setting, ["id", "key", "value"], registry=registry)
    result = mcp.call_tool("query_data", sql="SELECT upper(value) FROM setting ORDER BY id")
    assert data(result)["rows"] == [["WELCOME"], [MASK], ["TRUE"], ["TRUE"]]


def test_secrets_are_found_at_the_end_of_a_long_text(call, gateway):
    start, hook = "." * 5_000, "https://hooks.slack.com/services/"
    ends = {KEY: MASK, f"mcp_{'aB3' * 14}x": MASK, hook + "aB3" * 8: hook + MASK}
    shown = call(lambda request: {"notes": [f"{start} {end}" for end in rows.get() and ends]})
    assert data(shown) == {"notes": [f"{start} {end}" for end in ends.values()]}


def test_a_passwords_hash_is_masked_under_any_name(call):
    shown = call(lambda request: {"was": [make_password("sesame")], "price": "$5 or $6"})
    assert data(shown) == {"was": [MASK], "price": "$5 or $6"}


def test_a_password_in_a_url_and_our_own_token_are_masked(call, clerk):
    token = AccessToken.objects.issue(clerk, "laptop")[1]
    shown = data(call(lambda request: {"db": "postgres://shop:pw@db/shop", "note": f"Use {token}"}))
    assert shown == {"db": f"postgres://shop:{MASK}@db/shop", "note": f"Use {MASK}"}


LOADERS = {
    "instance": lambda: rows.get().api_key,
    "deferred": lambda: rows.only("host").get().api_key,
    "values": lambda: rows.values("host", "api_key").get()["api_key"],
    "values_list": lambda: rows.values_list("api_key", flat=True).get(),
    "iterator": lambda: next(rows.values_list().iterator())[2],
    "renamed": lambda: rows.values(other=F("api_key")).get()["other"],
    "function": lambda: rows.values_list(Upper("api_key"), flat=True).get(),
    "join": lambda: ShareLink.objects.values_list("gateway__api_key", flat=True).get(),
    "annotation": lambda: ShareLink.objects.annotate(other=F("gateway__api_key")).get().other,
    "subquery": lambda: ShareLink.objects.values_list(
        Subquery(rows.filter(pk=OuterRef("gateway")).values("api_key")), flat=True
    ).get(),
    "raw": lambda: raw("SELECT host, api_key FROM secrets_gateway"),
    "uuid": lambda: ShareLink.objects.values_list("uuid", flat=True).get(),
    "uuid in hex": lambda: ShareLink.objects.get().uuid.hex,
    "encrypted": lambda: rows.values_list("account", flat=True).get(),
    "inside JSON": lambda: rows.values_list("credentials", flat=True).get()["login"][0],
}


@pytest.mark.parametrize("load", LOADERS.values(), ids=LOADERS)
def test_what_was_loaded_from_a_secret_field_is_masked_anywhere(call, gateway, load):
    rows.update(account="DE02 1203 0000", credentials={"login": ["open sesame"]})
    ShareLink.objects.create(gateway=gateway)
    assert data(call(lambda request: {"run": f"pay --as {load()} now"})) == {
        "run": f"pay --as {MASK} now"
    }


def test_a_secret_that_comes_from_the_sites_cache_is_masked(call, gateway):
    link, other = ShareLink.objects.create(gateway=gateway), str(uuid.uuid4())
    cache.set("names", {"link": str(link), "run": f"pay --as {KEY}", "job": other})
    assert data(call(lambda request: cache.get("names"))) == {
        "link": f"Link {MASK}",
        "run": f"pay --as {MASK}",
        "job": other,
    }


def test_what_did_not_come_from_a_cache_is_not_looked_up(call, gateway):
    cache.set("theme", "dark")
    with CaptureQueriesContext(connection) as queries:
        data(call(lambda request: {"theme": cache.get("theme"), "job": str(uuid.uuid4())}))
    assert "secrets_" not in str(queries.captured_queries)


def test_a_question_about_a_secret_is_no_secret(call, gateway):
    state = Case(When(api_key="", then=Value("not set up")), default=Value("connected"))
    assert data(call(lambda request: rows.values(state=state).get())) == {"state": "connected"}


def saved(key):
    row = rows.get()
    row.api_key = key
    row.save()


def inserted(key):
    row = Gateway()
    row.api_key = key
    row.save()


def in_bulk(key):
    row = rows.get()
    row.api_key = key
    rows.bulk_update([row], ["api_key"])


@pytest.mark.parametrize("store", [saved, inserted, in_bulk, lambda key: rows.update(api_key=key)])
def test_what_was_stored_in_a_secret_field_is_masked(call, gateway, store):
    def rotate(request):
        store("fresh-77aa01bc")
        return {"said": "It is fresh-77aa01bc."}

    assert data(call(rotate, "create")) == {"said": f"It is {MASK}."}
    assert rows.filter(api_key="fresh-77aa01bc").exists()


def test_the_callers_own_row_counts_as_loaded(call):
    assert data(call(lambda request: {"hash": request.user.password})) == {"hash": MASK}


@pytest.mark.parametrize(
    "cut, shown",
    [
        (lambda key: key[:9] + "…", f"{MASK}…"),
        (lambda key: key[:12], MASK),
        (lambda key: f"Key {key[:14]} (cut)", f"Key {MASK} (cut)"),
        (lambda key: "..." + key[-14:], f"...{MASK}"),
        (lambda key: "..." + key[-4:], "...65c1"),
        (lambda key: key[:14] + "000-another", "live-4f9a2c7e1000-another"),
    ],
)
def test_a_secret_that_is_cut_short_is_masked(call, gateway, cut, shown):
    assert data(call(lambda request: {"column": cut(rows.get().api_key)})) == {"column": shown}


def test_the_mask_does_not_confirm_a_guess_letter_by_letter(call, gateway):
    def echo(request):
        return {"host": rows.get().host, "guesses": [f"{KEY[:13]}{each}…" for each in "0123abc"]}

    assert set(data(call(echo))["guesses"]) == {f"{MASK}…"}


def test_a_webhooks_address_is_secret_but_not_its_host(call):
    Webhook.objects.create(url="https://hooks.example/T0/9f8e7d6c5b4a39281706")

    def answer(request):
        url = Webhook.objects.get().url
        return {"url": url, "column": url[:38] + "…", "help": "https://hooks.example/T0/help"}

    assert data(call(answer)) == {
        "url": MASK,
        "column": f"https://hooks.example/T0/{MASK}…",
        "help": "https://hooks.example/T0/help",
    }


def test_a_short_secret_blots_out_nothing_else(call, gateway, configure):
    configure(SECRET_FIELDS=["secrets.Gateway.pin"])
    rows.update(pin="12", api_key="test")
    other = {"room": "12", "said": "The latest test"}
    assert data(call(lambda request: {**rows.values("pin", "api_key").get(), **other})) == {
        "pin": MASK,
        "api_key": MASK,
        "room": "12",
        "said": f"The latest {MASK}",
    }


def test_thousands_of_secrets_are_all_found(call):
    rows.bulk_create(Gateway(api_key=f"sk_live_{uuid.uuid4().hex}") for _ in range(2000))
    shown = data(call(lambda request: {"all": ",".join(row.api_key for row in rows.all())}))
    assert shown["all"] == ",".join([MASK] * 2000)


def test_not_secret_fields_shows_a_field_and_a_key(call, gateway, configure):
    rows.update(secret_santa="Grace Hopper")

    def answer(request):
        return {"secret_santa": rows.get().secret_santa, "game_token": "top hat"}

    assert data(call(answer)) == {"secret_santa": MASK, "game_token": MASK}
    configure(NOT_SECRET_FIELDS=["secrets.gateway.secret_*", "*.game_token"])
    assert data(call(answer)) == {"secret_santa": "Grace Hopper", "game_token": "top hat"}


def test_an_error_is_masked_for_the_agent_and_in_the_log(call, gateway):
    def fail(request):
        raise exceptions.ValidationError(f"The bank refused {rows.get().api_key}.")

    assert text_of(call(fail)) == ToolCall.objects.get().detail == f"The bank refused {MASK}."


def test_a_hand_written_tool_returns_what_its_author_chose(registry, mcp, gateway):
    @registry.tool
    def reveal() -> dict:
        """Give the key."""
        return {"api_key": rows.get().api_key}

    assert json.loads(text_of(mcp.call_tool("reveal"))) == {"api_key": KEY}


@pytest.mark.parametrize("action", ["retrieve", "partial_update"])
def test_a_masked_result_fits_the_output_schema(registry, mcp, gateway, configure, action):
    class Serializer(serializers.ModelSerializer):
        link = serializers.UUIDField(source="uuid")
        number = serializers.IntegerField(source="gateway.token_count", allow_null=True)
        name = serializers.CharField(source="__str__", read_only=True)
        copy = serializers.SerializerMethodField()

        class Meta:
            model, fields = ShareLink, ["id", "uuid", "link", "number", "name", "copy"]

        def get_copy(self, row) -> uuid.UUID:
            return row.uuid

    class Links(viewsets.ModelViewSet):
        queryset, serializer_class = ShareLink.objects.all(), Serializer

    configure(SECRET_FIELDS=["*.token_count"])
    register_viewset(Links, "link", [action], registry=registry)
    link = ShareLink.objects.create(gateway=gateway)
    shown = data(mcp.call_tool(f"{action}_link", id=link.pk))
    [tool] = [each for each in mcp.list_tools() if each.name == f"{action}_link"]
    jsonschema.validate(shown, tool.output_schema, format_checker=jsonschema.FormatChecker())
    assert (shown.pop("id"), shown.pop("name")) == (link.pk, f"Link {MASK}")
    assert set(shown.values()) <= {MASK, None}


@pytest.mark.parametrize(
    "kind, text",
    [
        ("text/csv", "host,api_key\npay.example,{}\n"),
        ("text/plain", "HOST=pay.example\nAPI_KEY={}\n"),
        ("application/json", '[{{"host":"pay.example","api_key":"{}"}}]'),
    ],
)
def test_a_text_file_is_masked_by_key(call, kind, text):
    [block] = call(lambda request: download(text.format(KEY), kind)).content
    assert block.resource.text == text.format(MASK)


def test_a_text_file_is_masked_by_value_however_it_is_escaped(call, gateway):
    rows.update(api_key='a&b <"c"> é')

    def page(request):
        rows.get()
        return download("a&amp;b &lt;&quot;c&quot;&gt; é | a%26b+%3C%22c%22%3E+%C3%A9", "text/html")

    assert call(page).content[0].resource.text == f"{MASK} | {MASK}"


def zipped(text):
    with zipfile.ZipFile(file := io.BytesIO(), "w", zipfile.ZIP_DEFLATED) as archive:
        archive.writestr("sheet.xml", text * 3)
    return file.getvalue()


@pytest.mark.parametrize("limit", [10, 10_000], ids=["linked", "embedded"])
@pytest.mark.parametrize(
    "pack", [zipped, lambda text: gzip.compress(text.encode() * 3), lambda t: t.encode("utf-16")]
)
def test_a_file_that_cannot_be_masked_is_withheld(call, gateway, configure, pack, limit):
    configure(MAX_EMBEDDED_FILE_SIZE=limit)
    withheld = call(lambda request: download(pack(f"Key: {rows.get().api_key}")))
    assert withheld.is_error and "withheld" in text_of(withheld)
    assert not call(lambda request: download(pack(f"Host: {rows.get().host}"))).is_error


def test_a_linked_file_is_withheld_for_a_secret_key_or_for_its_name(call, gateway, configure):
    configure(MAX_EMBEDDED_FILE_SIZE=10)
    assert "withheld" in text_of(call(lambda request: download(json.dumps({"token": KEY}))))
    assert "withheld" in text_of(call(lambda request: download("x" * 20, name=rows.get().api_key)))


def test_a_secret_in_a_json_field_is_masked_away_from_its_key(call):
    Webhook.objects.create(headers={"Authorization": "sesame-4711", "Accept": "text/plain"})

    def answer(request):
        return {"said": " ".join(Webhook.objects.get().headers.values())}

    assert sorted(data(call(answer))["said"].split()) == [MASK, "text/plain"]


def test_a_secret_is_masked_across_a_folded_line(call):
    rows.create(api_key="correct horse battery")
    result = call(lambda request: {"yaml": "key: " + rows.get().api_key.replace(" b", "\n  b")})
    assert data(result) == {"yaml": f"key: {MASK}"}


def test_a_credential_that_the_call_issued_is_masked_though_only_its_hash_is_stored(call):
    plain = {"id": str(uuid.uuid4()), "slug": "the-2026-annual-report-for-everyone"}

    def issue(request):
        AccessKey.objects.create(key="its-hash")
        return {"one": "AbCdEfGh.qRsTuVwXyZaBcDeFgHiJkLmNoPqRsTuV", "two": "0f9e" * 16, **plain}

    assert data(call(issue, "create")) == {"one": f"AbCdEfGh.{MASK}", "two": MASK, **plain}


def test_a_mask_that_is_sent_back_moves_with_its_item():
    stored = [{"url": "prod", "token": "first"}, {"url": "vendor", "token": "second"}]
    sent = [{**each, "token": MASK} for each in reversed(stored)]
    assert unmasked(sent, stored) == stored[::-1]
