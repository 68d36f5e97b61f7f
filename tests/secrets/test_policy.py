"""Which fields and models are secret."""

import os
import subprocess
import sys
from functools import wraps

import pytest
from django import forms
from django.contrib import admin
from django.db import models
from django.test.utils import isolate_apps

from mcp_tools.secrets import policy
from mcp_tools.secrets.masking import unmasked
from tests.secrets.conftest import MASK
from tests.secrets.models import AccessKey, Gateway, ShareLink, Use, Webhook
from tests.support.sites import ROOT

pytestmark = pytest.mark.filterwarnings("ignore:The default scheme will be changed")

SECRET = """Site.password Site.smtp_password Site.client_secret Site.refresh_token Site.totp
Site.apiKey Site.api_key_readonly Site.private_key Site.credentials Site.invite_code
Site.auth_psk Site.preshared_key Site.pre_shared_key ApiToken.key_hash
Site.slack_webhook_url Webhook.url AuthToken.key Credential.data Device.seed Grant.code
Channel.value Integration.value
EmailConfirmation.key ShareLinkBundle.slug Invitation.uuid Project.ping_key""".split()  # noqa: SIM905
PLAIN = """Site.sort_key Site.public_key Site.key Site.keywords Site.secretary Site.token_type
Site.token_url Site.api_key_id Site.api_key_prefix Site.password_changed_at Site.code Site.slug
Channel.code ChannelReading.value
Token.name Device.model ShareLink.title Webhook.name TokenUsage.value""".split()  # noqa: SIM905


def field_of(label, field):
    name, attribute = label.split(".")
    with isolate_apps():
        meta = type("Meta", (), {"app_label": "made_up"})
        type(name, (models.Model,), {"__module__": __name__, "Meta": meta, attribute: field})
    return field


def test_a_text_field_is_judged_by_its_name_and_its_models():
    fields = {label: field_of(label, models.TextField()) for label in SECRET + PLAIN}
    assert [label for label, field in fields.items() if policy.is_secret_field(field)] == SECRET


@pytest.mark.parametrize(
    "field", [models.IntegerField(), models.DateField(), models.TextField(choices=[("a", "A")])]
)
def test_a_number_a_date_or_a_choice_is_not_secret_by_name(field):
    assert not policy.is_secret_field(field_of("Site.token", field))


def test_a_secret_key_makes_its_model_and_the_relations_to_it_secret(tables):
    assert list(filter(policy.is_secret_model, [AccessKey, Use, ShareLink])) == [AccessKey]
    assert policy.is_secret_field(Use._meta.get_field("by"))


def test_a_lookup_that_meets_a_secret_is_secret(tables):
    secret = ["uuid", "-uuid", "^gateway__api_key", "gateway__credentials__user__startswith"]
    plain = ["pk", "gateway", "gateway__host__iexact", "gateway__sort_key", "method", len]
    assert [path for path in secret + plain if policy.is_secret_path(ShareLink, path)] == secret


def test_views_that_name_a_credential():
    named = ["TOTPView", "ObtainAuthToken", "list_accesstoken", "Setup2FAView", "reset-password"]
    others = ["ProfileView", "KeywordViewSet", "TokenizerView", "SecretaryList"]
    assert list(filter(policy.names_a_credential, named + others)) == named


class Declaring(forms.ModelForm):
    pin = forms.CharField(widget=forms.PasswordInput)


class SettingUp(forms.ModelForm):
    def __init__(self, *args, **kwargs):
        super().__init__(*args, **kwargs)
        self.fields["pin"].widget = forms.PasswordInput()


def get_form(self, request, obj=None, **kwargs):
    self.readonly_fields = ["host"]
    kwargs["widgets"] = {"pin": forms.PasswordInput}
    return admin.ModelAdmin.get_form(self, request, obj, **kwargs)


@wraps(admin.ModelAdmin.formfield_for_dbfield)
def decorated(self, field, request, **kwargs):
    return formfield_for_dbfield(self, field, request, **kwargs)


def formfield_for_dbfield(self, field, request, **kwargs):
    if field.name == "host":
        self.admin_site.counted.append(Gateway.objects.count())
    return field.formfield(widget=forms.PasswordInput if field.name == "pin" else None)


@pytest.mark.parametrize(
    "options",
    [
        {"form": Declaring},
        {"form": SettingUp},
        {"form": forms.modelform_factory(Gateway, fields=[], widgets={"pin": forms.PasswordInput})},
        {"get_form": get_form},
        {"formfield_for_dbfield": formfield_for_dbfield},
        {"formfield_for_dbfield": decorated},
    ],
)
def test_a_password_input_on_any_admin_site_makes_a_secret(call, options):
    Gateway.objects.create(pin="4821")
    site = admin.AdminSite(name="another")
    assert call(lambda request: Gateway.objects.values("pin").get()).structured_content == {
        "pin": "4821"
    }
    site.counted = []
    site.register(Gateway, **options)
    try:
        shown = call(lambda request: Gateway.objects.values("pin", "host").get())
        assert shown.structured_content == {"pin": MASK, "host": "pay.example"}
        assert (site.get_model_admin(Gateway).readonly_fields, site.counted) == ((), [])
    finally:
        site.unregister(Gateway)


def test_a_password_input_of_an_inline_makes_a_secret(tables):
    class Inline(admin.TabularInline):
        model = Webhook
        formfield_overrides = {models.JSONField: {"widget": forms.PasswordInput}}

    headers, site = Webhook._meta.get_field("headers"), admin.AdminSite(name="another")
    site.register(Gateway, inlines=[Inline])
    assert policy.is_secret_field(headers)
    site.unregister(Gateway)
    assert not policy.is_secret_field(headers)


def test_a_mask_that_is_sent_back_stands_for_the_stored_value():
    stored = {"url": "https://a:pw@db", "keys": ["one", "two"], "port": 1}
    sent = {"url": f"https://a:{MASK}@db", "keys": [MASK, "three"], "port": 2}
    assert unmasked(sent, stored) == {"url": "https://a:pw@db", "keys": ["one", "three"], "port": 2}
    for unknown in ({"url": f"https://a:{MASK}@other"}, {"keys": [MASK]}, {"new": MASK}):
        with pytest.raises(ValueError, match="stands for a secret"):
            unmasked(unknown, stored)


def test_the_credential_models_of_allauth_and_django_otp_get_no_tools():
    """They need their own apps, and so their own process."""
    pytest.importorskip("django_otp")
    pytest.importorskip("allauth")
    script = """
import django
from tests.site import settings

settings.INSTALLED_APPS += ["allauth.account", "allauth.socialaccount", "allauth.usersessions"]
settings.INSTALLED_APPS += [f"django_otp.plugins.otp_{each}" for each in ("totp", "static")]
settings.MIDDLEWARE += ["allauth.account.middleware.AccountMiddleware"]
settings.ACCOUNT_USER_MODEL_USERNAME_FIELD = None
settings.ACCOUNT_EMAIL_CONFIRMATION_HMAC = False
django.setup()

from django.contrib import admin
from mcp_tools import Registry
from mcp_tools.modeladmin import register_admin

labels = ("account", "socialaccount", "usersessions", "otp_totp", "otp_static")
assert sum(model._meta.app_label in labels for model in admin.site._registry) == 8
register_admin(registry=(registry := Registry("own")))
lists = {name for name in registry.tools if name.startswith("list_")}
assert lists == {"list_auth_group", "list_account_emailaddress", "list_socialaccount_socialaccount"}
"""
    environment = {**os.environ, "DJANGO_SETTINGS_MODULE": "tests.site.settings"}
    subprocess.run([sys.executable, "-c", script], cwd=ROOT, env=environment, check=True)
