"""A model as tools, by way of a viewset built for it."""

import copy
from collections.abc import Callable, Iterable, Iterator, Mapping, Sequence
from contextlib import contextmanager, nullcontext
from functools import partial
from typing import Any

from django.core import checks
from django.core.exceptions import FieldDoesNotExist, ValidationError
from django.core.files.uploadedfile import UploadedFile
from django.db import IntegrityError, connections, models, router, transaction
from rest_framework import exceptions, filters, pagination, permissions, serializers, viewsets
from rest_framework.authentication import SessionAuthentication
from rest_framework.parsers import JSONParser
from rest_framework.renderers import JSONRenderer
from rest_framework.settings import api_settings

from mcp_tools.calls.effects import on_discard
from mcp_tools.database.transactions import rows_to_lock
from mcp_tools.declarations.context import Context
from mcp_tools.declarations.handlers import blame
from mcp_tools.declarations.registry import Registry
from mcp_tools.declarations.registry import registry as default_registry
from mcp_tools.drf.dispatch import Payload
from mcp_tools.drf.relations import (
    Relation,
    Rows,
    attribute_of,
    in_site,
    is_reverse,
    label_field,
    labelled_keys,
    shows_name,
    withhold_labels,
)
from mcp_tools.drf.viewsets import (
    ActionHandler,
    Actions,
    declare_actions,
    options_by_action,
)
from mcp_tools.openapi.secret_lookups import NO_COLUMN
from mcp_tools.schemas.choices import Related, followed_by_str
from mcp_tools.secrets.policy import is_secret_field, is_secret_model, is_secret_path

_UPDATES = ("update", "partial_update")


def register_model(
    model: type[models.Model],
    fields: Sequence[str],
    *,
    actions: Actions = ("list", "retrieve"),
    basename: str | None = None,
    queryset: Rows | None = None,
    related: Mapping[str, Rows] | None = None,
    defaults: Callable[[Context], Mapping[str, Any]] | None = None,
    search_fields: Sequence[str] | None = None,
    filter_fields: Sequence[str] | None = None,
    range_fields: Sequence[str] | None = None,
    read_only_fields: Sequence[str] = (),
    page_size: int = 25,
    registry: Registry = default_registry,
) -> None:
    """Declare tools for the listed fields of a model, under Django's model permissions.

    `queryset` gives the rows that a caller may reach, `related` the rows that each relation may be
    set to, and `defaults` the values that a new row gets whatever the caller sent. Without
    `related`, a relation takes the rows that the caller's own tools for its model reach.
    """
    with blame(f"register_model({model._meta.label})"):
        if is_secret_model(model):
            raise ValueError("its rows are credentials, so it gets no tools.")
        if isinstance(fields, str) or not fields:
            raise ValueError("list the fields to expose, so that a new column is never one.")
        names = list(dict.fromkeys([model._meta.pk.name, *fields]))
        columns = [column for name in names if (column := _column(model, name))]
        actions = options_by_action(actions)
        if "create" in actions and defaults is None:
            _check_creatable(model, [name for name in names if name not in read_only_fields])
        for name in (*(search_fields or ()), *(filter_fields or ()), *(range_fields or ())):
            if is_secret_path(model, name):
                raise ValueError(f"{name!r} is a secret. {NO_COLUMN}")
        plain = [each for each in columns if not is_secret_field(each)]
        if search_fields is None:
            search_fields = [each.name for each in plain if _is_text(each)]
        if filter_fields is None:
            filter_fields = [each.name for each in plain if _is_category(each)]
        if range_fields is None:
            range_fields = [each.name for each in plain if _is_quantity(each)]
        related = related or {}
        unlisted = {*filter_fields, *range_fields} - {each.name for each in columns}
        unlisted |= related.keys() - {attribute_of(each) for each in columns if each.is_relation}
        unlisted |= set(read_only_fields) - set(names)
        if unlisted:
            raise ValueError(f"{min(unlisted)!r} must be one of the listed model fields.")
    relations = [
        Relation(each, related.get(attribute_of(each)), queryset is not None, registry)
        for each in columns
        if each.is_relation
    ]
    ordering = [each.name for each in plain if each.concrete and not each.is_relation]
    backends = [Lookups, filters.SearchFilter, Ordering] if search_fields else [Lookups, Ordering]
    attributes: dict[str, Any] = {
        "__module__": model.__module__,
        "__doc__": None,
        "queryset": models.QuerySet(model).none(),  # The manager may need a request's scope.
        "serializer_class": _serializer_for(model, names, relations, read_only_fields),
        "pagination_class": type(
            "Pages", (pagination.PageNumberPagination,), {"page_size": page_size}
        ),
        "filter_backends": backends,
        "search_fields": search_fields,
        "lookups": lookups_for(filter_fields, range_fields),
        "ordering_fields": ordering,
        "listed": fields,
        "relations": relations,
        "prefetched": list(_prefetches(relations)),
        "rows": staticmethod(queryset) if queryset else None,
        "defaults": staticmethod(defaults) if defaults else None,
    }
    viewset = type(f"{model.__name__}Tools", (_ModelTools,), attributes)
    with blame(f"register_model({model._meta.label})"):
        declare_actions(viewset, basename, actions, _ModelHandler, registry)


class _ModelHandler(ActionHandler):
    """It asks the tools of related models before and after its own site pass, never inside it."""

    @property
    def has_own_request(self) -> bool:
        return bool(self._guarded)

    @property
    def rows_reached(self) -> Callable[..., list[Any]] | None:
        viewset = self.action.viewset

        def find(context: Context, condition: models.Q, shows_names: bool) -> list[Any]:
            def is_shown(row: Any) -> bool:
                return shows_name(row, [getattr(row, name, None) for name in columns])

            def work(inner: Context) -> list[Any]:
                rows = viewset.rows_for(inner).filter(condition)
                return [row for row in rows if not shows_names or is_shown(row)]

            plain = {each.name for each in self.model._meta.fields if not each.is_relation}
            columns = ["pk", *plain.intersection(viewset.listed)]
            return in_site(context, work)

        return None if self.action.name in ("create", "destroy") else find

    def related(self, context: Context, argument: str, model: Any, key: Any) -> Related:
        relations: list[Relation] = self.action.viewset.relations
        own = [each for each in relations if argument in (each.name, f"new_{each.name}")]
        return own[0].related(context) if own else super().related(context, argument, model, key)

    def check(self) -> Iterator[checks.CheckMessage]:
        for relation in (each for each in self._guarded if each.needs_related):
            other = relation.column.related_model
            yield checks.Error(
                f"Nothing says which rows {relation.name!r} may reach: {other._meta.label} has no "
                "tools, and queryset= limits the caller's own rows.",
                f"Pass related={{{relation.name!r}: lambda ctx: ...}}, giving the caller's rows.",
                f"register_model({self.model._meta.label})",
                "mcp_tools.E012",
            )

    def send(self, context: Context, payload: Payload) -> Any:
        body = {} if payload.instead else payload.body or {}
        for each in self._guarded:
            if each.name in body and not each.rows:
                payload.reached[each] = each.reached(each.keys_in(body[each.name]), context)
        response, rows, named = in_site(context, partial(self._dispatch, payload))
        for relation, keys in named.items():
            keys -= payload.reached.get(relation) or set()
            if keys and (keys := keys - (relation.reached(keys, context) or set())):
                withhold_labels(relation, rows, keys)
                if not payload.instead:
                    response.content = response.rendered_content
        return response

    def _dispatch(
        self, payload: Payload, context: Context
    ) -> tuple[Any, list[Any], dict[Relation, set[Any]]]:
        """Also gives the result's rows, and the keys that they name beyond those of `related`."""
        locks = self.action.name in _UPDATES and not payload.instead
        database = router.db_for_write(self.model)
        needs_transaction = locks and not connections[database].in_atomic_block
        with transaction.atomic(database) if needs_transaction else nullcontext():
            response = super().send(context, payload)
        rows = payload.shown
        if response.status_code in (200, 201):
            rows = response.data["results"] if self.action.name == "list" else [response.data]
        named = {each: labelled_keys(each, rows) for each in self._guarded}
        for each, keys in named.items():
            if each.rows and keys:
                keys -= each.keys_of(each.rows(context).filter(each.among(keys)))
        return response, rows, named

    @property
    def _guarded(self) -> list[Relation]:
        return [each for each in self.action.viewset.relations if not each.is_open]


class _ModelPermissions(permissions.DjangoModelPermissions):
    perms_map = {
        **permissions.DjangoModelPermissions.perms_map,
        "GET": ["%(app_label)s.view_%(model_name)s"],
    }

    def has_permission(self, request: Any, view: Any) -> bool:
        # DRF's would call get_queryset(), which may need a scope that a listing does not have.
        needed = self.get_required_permissions(request.method, view.queryset.model)
        return bool(
            request.user and request.user.is_authenticated and request.user.has_perms(needed)
        )


class _ModelTools(viewsets.ModelViewSet[Any]):
    permission_classes = [_ModelPermissions]
    # The project's defaults are for its own REST API, and may be nothing like these.
    authentication_classes = [SessionAuthentication]
    parser_classes = [JSONParser]
    renderer_classes = [JSONRenderer]
    versioning_class = None
    request: Any
    queryset: Any
    relations: list[Relation]
    prefetched: list[str]
    rows: Any
    defaults: Any

    @classmethod
    def rows_for(cls, context: Context) -> Any:
        return (cls.rows(context) if cls.rows else cls.queryset.model._default_manager).all()

    def get_queryset(self) -> Any:
        rows = self.rows_for(self.request.mcp_context).prefetch_related(*self.prefetched)
        # A replica may lag, and what is read here is saved again.
        is_read = self.request.method == "GET"
        return rows if is_read else rows.using(rows._db or router.db_for_write(rows.model))

    def get_object(self) -> Any:
        """save() writes every column, so an update locks its row and then reads it again.

        The lock takes in no table that `queryset` joins, and no row that is out of reach.
        """
        row = super().get_object()
        connection = connections[row._state.db]
        is_update = self.action in _UPDATES and not self.request.mcp_payload.instead
        if not (is_update and connection.features.has_select_for_update):
            return row
        list(rows_to_lock(type(row), connection.alias).filter(pk=row.pk))
        return super().get_object()

    def perform_create(self, serializer: Any) -> None:
        defaults = self.defaults(self.request.mcp_context) if self.defaults else {}
        self._save(serializer, defaults)

    def perform_update(self, serializer: Any) -> None:
        self._save(serializer, {})

    def perform_destroy(self, instance: Any) -> None:
        try:
            instance.delete()
        except (models.ProtectedError, models.RestrictedError):
            raise exceptions.ValidationError("Other rows depend on this one.") from None

    def _save(self, serializer: Any, defaults: Mapping[str, Any]) -> None:
        for relation, reached in self.request.mcp_payload.reached.items():
            if reached is None and relation.name in serializer.validated_data:
                relation.check_kept(serializer.validated_data[relation.name], serializer.instance)
        with _saving(serializer, defaults) as row:
            if self.rows and not self.get_queryset().filter(pk=row.pk).exists():
                raise exceptions.PermissionDenied(
                    "Those values would put the row out of your reach."
                )


def _serializer_for(
    model: Any,
    names: list[str],
    relations: list[Relation],
    read_only: Sequence[str],
) -> type[serializers.ModelSerializer[Any]]:
    labels = {each.label: label_field(each) for each in relations if each.label not in names}

    def get_fields(self: Any) -> Any:
        fields = serializers.ModelSerializer.get_fields(self)
        view, key = self.context["view"], model._meta.pk
        # Saving under another key would make a new row, with only the permission to change.
        if view.action != "create" or (key.name not in view.listed and key.has_default()):
            fields[key.name].read_only, fields[key.name].required = True, False
        if not getattr(view, "swagger_fake_view", False):
            request = self.context["request"]
            for each in (each for each in relations if not fields[each.name].read_only):
                field: Any = getattr(fields[each.name], "child_relation", fields[each.name])
                if each.rows:
                    field.queryset = each.rows(request.mcp_context)
                elif each in request.mcp_payload.reached:
                    each.limit(field, request.mcp_payload.reached[each], self.instance)
        return fields

    # Writing a reverse relation would change rows of another model, under no permission of its.
    reverse = [each.name for each in relations if is_reverse(each.column)]
    options = {
        "model": model,
        "fields": [*names, *labels],
        "read_only_fields": [*reverse, *read_only],
    }
    attributes = {"Meta": type("Meta", (), options), "get_fields": get_fields, **labels}
    return type(f"{model.__name__}Serializer", (_ModelSerializer,), attributes)


def _prefetches(relations: list[Relation]) -> Iterator[str]:
    for relation in relations:
        yield relation.name
        for path in followed_by_str(relation.column.related_model):
            yield f"{relation.name}__{path}"


def _column(model: Any, name: str) -> Any:
    """The model field of this name, or None for a property."""
    for relation in model._meta.related_objects:
        if relation.get_accessor_name() == name:
            return relation
    try:
        return model._meta.get_field(name)
    except FieldDoesNotExist:
        if not hasattr(model, name):
            raise ValueError(f"the model has no field {name!r}.") from None
        return None


def _check_creatable(model: Any, names: list[str]) -> None:
    for column in model._meta.concrete_fields:
        filled = column.null or column.blank or column.has_default() or column.has_db_default()
        if not filled and column.name not in names and not column.auto_created:
            raise ValueError(
                f"a new row needs {column.name!r}. List it in fields, or set it with "
                f"defaults=lambda ctx: {{{column.name!r}: ...}}."
            )


def _is_text(column: Any) -> bool:
    return isinstance(column, models.CharField | models.TextField) and not column.choices


def _is_category(column: Any) -> bool:
    has_choices = bool(getattr(column, "choices", None))
    return has_choices or isinstance(column, models.BooleanField | models.ForeignKey)


def _is_quantity(column: Any) -> bool:
    kinds = models.DateField | models.DecimalField | models.FloatField | models.IntegerField
    return isinstance(column, kinds) and not (column.choices or column.primary_key)


# DRF finds a field's conditional constraints by its name, and builds a queryset for each.
UNNAMED = ""


class _ModelSerializer(serializers.ModelSerializer[Any]):
    """It is described without the model's manager, which may need a request's scope."""

    def build_standard_field(self, field_name: str, model_field: Any) -> Any:
        if self._is_described():
            field_name = UNNAMED
        return super().build_standard_field(field_name, model_field)

    def build_relational_field(self, field_name: str, relation_info: Any) -> Any:
        if self._is_described() and relation_info.model_field:
            column = copy.copy(relation_info.model_field)
            column.get_limit_choices_to = dict  # DRF would filter by it, and no schema shows it.
            field_name, relation_info = UNNAMED, relation_info._replace(model_field=column)
        return super().build_relational_field(field_name, relation_info)

    def _is_described(self) -> bool:
        return getattr(self.context["view"], "swagger_fake_view", False)


_WORDS = {
    "exact": "Only rows with this {}.",
    "gte": "Only rows whose {} is at least this.",
    "lte": "Only rows whose {} is at most this.",
}


def lookups_for(exact: Iterable[str], ranges: Iterable[str]) -> dict[str, tuple[str, str]]:
    """Each argument, with the field and the lookup that it stands for."""
    taken = ("page", api_settings.SEARCH_PARAM, api_settings.ORDERING_PARAM)
    lookups = {f"{name}__exact" if name in taken else name: (name, "exact") for name in exact}
    return lookups | {f"{name}__{end}": (name, end) for name in ranges for end in ("gte", "lte")}


class Lookups(filters.BaseFilterBackend):
    validates_values = True

    def filter_queryset(self, request: Any, queryset: Any, view: Any) -> Any:
        for argument, (name, lookup) in view.lookups.items():
            if (text := request.query_params.get(argument)) is not None:
                column = queryset.model._meta.get_field(name)
                try:
                    value = _value_field(column).run_validation(text)
                except exceptions.ValidationError as error:
                    raise exceptions.ValidationError({argument: error.detail}) from None
                path = f"{name}__pk" if column.is_relation else name
                queryset = queryset.filter(**{f"{path}__{lookup}": value})
        return queryset

    def get_schema_operation_parameters(self, view: Any) -> list[Any]:
        from mcp_tools.drf.openapi import id_or_name, inspecting  # Imports drf-spectacular.

        parameters = []
        with inspecting(view, "GET") as inspector:
            inspector.takes_names = True
            for argument, (name, lookup) in view.lookups.items():
                column = view.queryset.model._meta.get_field(name)
                words = _WORDS[lookup].format(column.attname)
                if lookup == "lte" and isinstance(column, models.DateTimeField):
                    words += " A date alone means the start of that day."
                schema = inspector.describe_field(_value_field(column))
                if isinstance(column, models.ForeignKey) and column.target_field.primary_key:
                    words = _WORDS[lookup].format(column.verbose_name)
                    schema = id_or_name(column.related_model)
                parameters.append(
                    {"name": argument, "in": "query", "description": words, "schema": schema}
                )
        return parameters


class Ordering(filters.OrderingFilter):
    def get_ordering(self, request: Any, queryset: Any, view: Any) -> list[Any]:
        given = request.query_params.get(self.ordering_param)
        terms = [term.strip() for term in given.split(",")] if given else []
        if any(term.removeprefix("-") not in view.ordering_fields for term in terms):
            raise exceptions.ValidationError({self.ordering_param: self._help(view)})
        # Ends with the primary key, or rows that tie could repeat or vanish between pages.
        return [*(terms or queryset.query.order_by or queryset.model._meta.ordering), "pk"]

    def get_schema_operation_parameters(self, view: Any) -> list[Any]:
        (parameter,) = super().get_schema_operation_parameters(view)
        return [{**parameter, "description": self._help(view)}]

    def _help(self, view: Any) -> str:
        return f"Sort by one of: {', '.join(view.ordering_fields)}. Start with - to reverse."


def _value_field(column: Any) -> serializers.Field[Any, Any, Any, Any]:
    """A serializer field for a column's values. A relation's are its ids, existing or not."""
    while column.is_relation:
        column = column.related_model._meta.pk
    kind, options = serializers.ModelSerializer().build_standard_field(UNNAMED, column)
    kept = ("choices", "max_digits", "decimal_places", "model_field")
    field: Any = kind(**{key: value for key, value in options.items() if key in kept})
    field.field_name = column.name
    return field  # type: ignore[no-any-return]


@contextmanager
def _saving(serializer: Any, defaults: Mapping[str, Any]) -> Iterator[Any]:
    """Gives the saved row. Whatever rolls the write back, now or later, deletes its uploads."""
    model, values = serializer.Meta.model, {**serializer.validated_data, **defaults}
    row = model() if serializer.instance is None else serializer.instance
    uploaded = [
        column.name
        for column in model._meta.concrete_fields
        if isinstance(column, models.FileField)
        and isinstance(values.get(column.name), UploadedFile)
    ]
    many = {column.name for column in model._meta.many_to_many}
    for name in values.keys() - many:
        setattr(row, name, values[name])
    for column in _clean(row, serializer, defaults):
        values.pop(column.attname, None)
        values[column.name] = getattr(row, column.name)
    # Saving gives these very objects their stored names, even if it then fails.
    files = {name: getattr(row, name) for name in uploaded}
    database = router.db_for_write(model, instance=row)
    discard = partial(_discard, files, models.QuerySet(model, using=database))
    try:
        with transaction.atomic(database):
            yield serializer.save(**values | files)
    except BaseException as error:
        discard()
        if isinstance(error, IntegrityError):  # From a constraint on a field that is not listed.
            raise exceptions.ValidationError("Those values clash with a row or a rule.") from None
        raise
    on_discard(discard)


def _discard(files: Mapping[str, Any], rows: models.QuerySet[Any]) -> None:
    """Delete the stored files that no row has. Some storages write over one of the same name."""
    for column, file in files.items():
        if file and file._committed and not rows.filter(**{column: file.name}).exists():
            file.storage.delete(file.name)


def _clean(row: Any, serializer: Any, defaults: Mapping[str, Any]) -> list[Any]:
    """Validate as a ModelForm does. Returns the columns that clean() changed."""
    columns = [column for column in row._meta.concrete_fields if not column.generated]
    before = [getattr(row, column.attname) for column in columns]
    # The others may get their values only in save(). The database checks those.
    writable = {name for name, field in serializer.fields.items() if not field.read_only}
    others = {column.name for column in row._meta.fields} - writable
    try:
        row.clean()
        row.validate_unique(exclude=others)
        row.validate_constraints(exclude=others - defaults.keys())
    except ValidationError as error:
        raise exceptions.ValidationError(serializers.as_serializer_error(error)) from None
    return [
        column
        for column, value in zip(columns, before, strict=True)
        if getattr(row, column.attname) is not value
    ]
