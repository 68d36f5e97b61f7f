"""What is secret: which fields, which models, and which keys of a result.

Names are judged by whole words, so `apiKey` is a secret and `keywords` is not.
"""

import re
from collections.abc import Iterator
from contextlib import ExitStack, contextmanager, suppress
from copy import copy
from fnmatch import fnmatchcase
from functools import cache, lru_cache
from typing import Any, NamedTuple
from weakref import WeakKeyDictionary, ref

from django.apps import apps
from django.contrib.admin import ModelAdmin
from django.contrib.admin.sites import all_sites
from django.contrib.admin.utils import NotRelationField, get_fields_from_path
from django.core.exceptions import FieldDoesNotExist
from django.db import connections, models
from django.forms import BaseModelForm, modelform_factory
from django.http import HttpRequest

from mcp_tools.conf import get_settings
from mcp_tools.stock import module_of

_WORD = re.compile(r"[A-Z]{2,}s(?![a-z])|[A-Z]+(?![a-z])|[A-Z]?[a-z]+")
# These two are matched against words joined by spaces. Words are also run together: "authtoken".
_SECRET = re.compile(
    r"""\b(?: \w*(?:password|passwd|passphrase|passcode|secret|credential)s? | passwordhash | pwd
            | \w*token(?<!page[ ]token) | tokens$ | [th]?otp | jwt | authori[sz]ation
            | (?:api|private|access|secret|session|signing|encryption)[ ]?keys?
            | (?:auth|service|activation|consumer|hmac|ssh)[ ]?keys?
            | (?:master|ping|ingest|ingestion|integration|webhook)[ ]?keys?
            | (?:pre)?shared[ ]?keys? | psk
            | dsn | connection[ ]string | (?:recovery|backup)[ ](?:key|code)s?
            | (?:smtp|imap|db|ftp)[ ]pass | (?:share|invite|invitation)[ ](?:slug|uuid|key|code)
    )\b""",
    re.VERBOSE,
)
_ABOUT_A_SECRET = re.compile(
    r"""^(?:has|is|can|needs|requires)\b
    | \b(?: ids? | types? | kind | names? | label | ur[li] | endpoint | prefix | count | length
            | at | on | by | date | time | expires | expiry | expiration | lifetime | ttl | created
            | changed | updated | used | status | state | enabled | required | method | scopes?
            | policy | hint | help | description | algorithm | format | usage | limit | symbol
    )$""",
    re.VERBOSE,
)
# Whoever has a webhook's address can post to it.
_WEBHOOK_URL = re.compile(r"\bweb ?hook url$")
# Each service names its own header, as X-Gotify-Key and Ocp-Apim-Subscription-Key do.
_KEY_HEADER = re.compile(r"(?i:x-(?:[\w-]+-)?(?:key|auth))|(?:[A-Z][a-z]+-){2,}Key")
_HOLDS_A_SECRET = re.compile(
    r"\b(?:token|key|secret|credential|device|authenticator|session|grant|confirmation)s?$"
)
_SENDS_ALERTS = re.compile(r"\b(?:channel|integration|notifier)$")  # By a URL or a bare token.
_SHARES = re.compile(r"\b(?:share|shared|invite|invitation)\b")
_SWITCH = re.compile(r"^.{0,3}$|\b(?:true|false|null|none)\W{0,3}$", re.IGNORECASE)
_ENCRYPTS = re.compile(r"encrypt|cryptography|pgcrypto|fernet", re.IGNORECASE)

# With these models an agent could issue itself a credential, or approve its own call.
_CREDENTIAL_CLASSES = (
    "mcp_tools.",
    "oauth2_provider.",
    "django.contrib.sessions.",
    "rest_framework.authtoken.",
    "rest_framework_simplejwt.",
    "rest_framework_api_key.",
    "knox.",
    "django_otp.",
    "allauth.account.models.EmailConfirmation",
    "allauth.idp.",
    "allauth.mfa.",
    "allauth.socialaccount.models.SocialApp",
    "allauth.socialaccount.models.SocialToken",
    "allauth.socialaccount.providers.openid.",
    "allauth.usersessions.",
    "wagtail.models.api.APIToken",
)
_FORM_HOOKS = ("get_form", "get_formset", "formfield_for_dbfield")

_inspected: WeakKeyDictionary[Any, frozenset[Any]] = WeakKeyDictionary()


def is_secret_field(field: Any) -> bool:
    """For a model's field. A relation is secret if the key that it holds is."""
    return _is_secret(field, _declared())


def secret_fields(model: Any) -> list[Any]:
    return [field for field in model._meta.concrete_fields if is_secret_field(field)]


def is_secret_model(model: Any) -> bool:
    """Whether its rows are credentials, so that it gets no tools."""
    if not _is_model(model):
        return False
    meta = model._meta
    keys = getattr(meta, "pk_fields", [meta.pk])
    return is_credential_table(model) or any(map(is_secret_field, keys))


def is_credential_table(model: Any) -> bool:
    """Whether it is one of those that are known by name, such as DRF's tokens."""
    return model._meta.db_table in _credential_tables()


def secret_models() -> frozenset[Any]:
    return frozenset(filter(is_secret_model, apps.get_models(include_auto_created=True)))


def is_secret_path(model: Any, path: Any) -> bool:
    """Whether a lookup such as "owner__api_key__startswith" meets a secret field or model."""
    for name in path.lstrip("-^=@$").split("__") if isinstance(path, str) else ():
        try:
            [field] = [model._meta.pk] if name == "pk" else get_fields_from_path(model, name)
        except (FieldDoesNotExist, NotRelationField):
            return False
        if is_secret_field(field) or is_secret_model(field.related_model):
            return True
        if (model := field.related_model) is None:
            return False
    return False


def is_secret_key(name: str) -> bool:
    """For a key in a result, or the name of a serializer's field."""
    settings = get_settings()
    return len(name) < 100 and _is_key(name, settings.SECRET_FIELDS, settings.NOT_SECRET_FIELDS)


def setting_fields(model: Any) -> tuple[Any, Any] | None:
    """The key and the value of a table of settings, such as django-constance's."""
    fields = {each.name: each for each in model._meta.concrete_fields}
    key, value = fields.get("key", fields.get("name")), fields.get("value")
    return (key, value) if key and value and holds_text(key) and holds_text(value) else None


def names_a_secret_setting(key: Any) -> bool:
    """By its name, or by its admin's form. A name with a space is a label: "Secret Santa"."""
    if not isinstance(key, str):
        return False
    return (" " not in key and is_secret_key(key)) or key in _declared().settings


def is_a_switch(value: Any) -> bool:
    """Such a setting's value is no secret, though its key may be ALLOW_TOKEN."""
    return bool(_SWITCH.search(str(value)))


def names_a_credential(view_name: str) -> bool:
    """Such a view may give its secret in a form that no mask can see, such as a QR code."""
    words = _words(view_name.replace("2", "Two"))
    return bool(
        _SECRET.search(words) or re.search(r"\b(?:mfa|two ?fa|two factor|\w*tokens)\b", words)
    )


def words_of(name: str) -> list[str]:
    return [word.lower() for word in _WORD.findall(name)]


def _is_model(model: Any) -> bool:
    """Some apps register a stand-in with the admin."""
    return isinstance(model, type) and issubclass(model, models.Model)


def _words(name: str) -> str:
    return " ".join(words_of(name))


@lru_cache(4096)
def _is_key(name: str, secret: tuple[str, ...], not_secret: tuple[str, ...]) -> bool:
    label = f"..{name}"  # Only a pattern for every model matches that.
    return not _matches(label, not_secret) and (_matches(label, secret) or _says_secret(name))


def _says_secret(name: str) -> bool:
    words = _words(name)
    is_secret = _SECRET.search(words) and not _ABOUT_A_SECRET.search(words)
    return bool(is_secret or _WEBHOOK_URL.search(words) or _KEY_HEADER.fullmatch(name))


def _matches(label: str, patterns: tuple[str, ...]) -> bool:
    return any(fnmatchcase(label.lower(), pattern.lower()) for pattern in patterns)


# Fields.


class _Declared(NamedTuple):
    """What the project says, in its settings and its admins."""

    secret: frozenset[Any]
    not_secret: frozenset[Any]
    settings: frozenset[str]  # The keys of those that are secret, whatever they are called.


def _is_secret(field: Any, declared: _Declared) -> bool:
    if not getattr(field, "concrete", False) or field.many_to_many or field in declared.not_secret:
        return False
    if field in declared.secret:
        return True
    if field.is_relation:
        return _is_secret(field.target_field, declared)
    # django-simple-history copies each field to a model of its own.
    if original := getattr(field.model, "instance_type", None):
        with suppress(FieldDoesNotExist, AttributeError):
            return _is_secret(original._meta.get_field(field.name), declared)
    return _looks_secret(field, field.model)


@cache
def _looks_secret(field: Any, model: Any) -> bool:
    if any(_ENCRYPTS.search(name) for name in _class_names(type(field))):
        return True
    if field.choices or not holds_text(field):
        return False
    name, owner = _words(field.name), _words(model.__name__)
    if name.removesuffix(" hash") in {"key", "code", "data", "value", "seed", "session data"} and (
        _HOLDS_A_SECRET.search(owner) or model._meta.db_table in _credential_tables()
    ):
        return True
    if name == "value" and _SENDS_ALERTS.search(owner):
        return True
    if name in {"slug", "uuid", "key", "code"} and _SHARES.search(owner):
        return True
    return _says_secret(field.name) or bool(_WEBHOOK_URL.search(f"{owner} {name}"))


def holds_text(field: Any) -> bool:
    field = getattr(field, "base_field", None) or getattr(field, "output_field", field)
    kinds = (models.CharField, models.TextField, models.JSONField, models.BinaryField)
    names = {"CharField", "TextField", "JSONField", "BinaryField", "UUIDField", "HStoreField"}
    return isinstance(field, kinds) or field.get_internal_type() in names


def _class_names(cls: type) -> Iterator[str]:
    return (f"{base.__module__}.{base.__name__}" for base in cls.__mro__)


def _credential_tables() -> frozenset[str]:
    return _tables_of(len(apps.get_models()))


@lru_cache(1)
def _tables_of(model_count: int) -> frozenset[str]:
    """By table, which takes in proxies and any other model of the same rows."""
    return frozenset(
        model._meta.db_table
        for model in apps.get_models(include_auto_created=True)
        if any(name.startswith(_CREDENTIAL_CLASSES) for name in _class_names(model))
    )


def version() -> tuple[Any, ...]:
    """It differs once an answer might. Admins register as late as when the URLs are imported."""
    settings = get_settings()
    admins = tuple((ref(site), len(site._registry)) for site in all_sites)
    loaded = apps.ready, len(apps.get_models())
    return settings.SECRET_FIELDS, settings.NOT_SECRET_FIELDS, admins, loaded


def _declared() -> _Declared:
    return _declared_in(version())


@lru_cache(1)
def _declared_in(version: tuple[Any, ...]) -> _Declared:
    settings, secret, keys = get_settings(), set[Any](), set[str]()
    for admin in [admin for site in all_sites for admin in site._registry.values()]:
        has_rows = _is_model(admin.model)
        if (inputs := _inspected.get(admin)) is None:
            inputs = _password_inputs(admin) if has_rows else _password_settings(admin)
        if apps.ready:
            _inspected[admin] = inputs
        (secret if has_rows else keys).update(inputs)
    secret |= _fields_matching(settings.SECRET_FIELDS)
    keys = {key for key in keys if not _matches(f"..{key}", settings.NOT_SECRET_FIELDS)}
    not_secret = _fields_matching(settings.NOT_SECRET_FIELDS)
    return _Declared(frozenset(secret), not_secret, frozenset(keys))


def _fields_matching(patterns: tuple[str, ...]) -> frozenset[Any]:
    return frozenset(
        field
        for model in (apps.get_models() if patterns else ())
        for field in model._meta.concrete_fields
        if _matches(f"{model._meta.label}.{field.name}", patterns)
    )


# What an admin gives a PasswordInput.


def _password_inputs(admin: Any) -> frozenset[Any]:
    """Those of its inlines too."""
    fields = {field.name: field for field in admin.model._meta.concrete_fields}
    found = {
        fields[name]
        for name, widget in _widgets(admin)
        if name in fields and _is_password_input(widget)
    }
    for inline in getattr(admin, "inlines", None) or ():
        with suppress(Exception):  # The admin's own checks report an inline that is broken.
            found |= _password_inputs(inline(admin.model, admin.admin_site))
    return frozenset(found)


def _password_settings(admin: Any) -> frozenset[str]:
    """For an admin that has a form of settings in place of a list, as django-constance's has."""
    found: set[str] = set()
    if not apps.ready:
        return frozenset()
    with _as_nobody() as request:
        forms = [getattr(admin, "change_list_form", None)]
        with suppress(Exception):
            forms.append(copy(admin).get_changelist_form(request))
        # A site's own form may need a user or a query, where the one that it extends does not.
        for form in {base for each in forms for base in getattr(each, "__mro__", ())}:
            fields = getattr(form, "base_fields", {})
            with suppress(Exception):
                fields = form(initial={}).fields
            found |= {name for name, each in fields.items() if _is_password_input(each.widget)}
    return frozenset(found)


def _widgets(admin: Any) -> Iterator[tuple[str, Any]]:
    for field in admin.model._meta.concrete_fields:
        kinds = (kind for kind in type(field).__mro__ if kind in admin.formfield_overrides)
        yield field.name, admin.formfield_overrides.get(next(kinds, None), {}).get("widget")
    for form in filter(None, (admin.form, getattr(admin, "add_form", None))):
        yield from (getattr(getattr(form, "_meta", None), "widgets", None) or {}).items()
        yield from ((name, each.widget) for name, each in getattr(form, "base_fields", {}).items())
    if apps.ready:
        yield from _widgets_set_by_code(admin).items()


def _widgets_set_by_code(admin: Any) -> dict[str, Any]:
    """As far as that code runs for nobody in particular, and without a query."""
    widgets: dict[str, Any] = {}
    hooks = (getattr(admin, name) for name in _FORM_HOOKS if hasattr(admin, name))
    has_hooks = any(not module_of(hook).startswith("django.") for hook in hooks)
    admin = copy(admin)  # A get_form() may set attributes, which real requests must not meet.
    with _as_nobody() as request:
        for field in filter(holds_text, admin.model._meta.fields) if has_hooks else ():
            with suppress(Exception):
                widgets[field.name] = admin.formfield_for_dbfield(field, request=request).widget
        forms = []
        if admin.form.__init__ is not BaseModelForm.__init__:
            with suppress(Exception):
                forms.append(modelform_factory(admin.model, admin.form, fields="__all__"))
        if has_hooks:
            with suppress(Exception):
                is_inline = not isinstance(admin, ModelAdmin)
                forms.append(
                    admin.get_formset(request).form if is_inline else admin.get_form(request)
                )
        for form in forms:
            fields = getattr(form, "base_fields", {})  # It may be a partial, or a function.
            with suppress(Exception):
                fields = form().fields
            widgets |= {n: f.widget for n, f in fields.items() if _is_password_input(f.widget)}
    return widgets


def _is_password_input(widget: Any) -> bool:
    parts = getattr(widget, "widgets", [widget])
    return any(getattr(part, "input_type", None) == "password" for part in parts)


@contextmanager
def _as_nobody() -> Iterator[HttpRequest]:
    from django.contrib.auth.models import AnonymousUser

    request = HttpRequest()
    request.user = AnonymousUser()
    with ExitStack() as stack:
        for connection in connections.all():
            stack.enter_context(connection.execute_wrapper(_refuse))
        yield request


def _refuse(*statement: Any) -> None:
    raise RuntimeError("An admin's form is inspected without queries.")
