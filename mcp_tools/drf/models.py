"""A model as tools, by way of a viewset built for it."""

from collections.abc import Callable, Iterator, Mapping, Sequence
from typing import Any

from django.core.exceptions import FieldDoesNotExist
from django.db import models
from rest_framework import exceptions, filters, pagination, permissions, serializers, viewsets
from rest_framework.parsers import JSONParser
from rest_framework.renderers import JSONRenderer

from mcp_tools.declarations.context import Context
from mcp_tools.declarations.handlers import blame
from mcp_tools.declarations.registry import Registry
from mcp_tools.declarations.registry import registry as default_registry
from mcp_tools.drf.model_filters import Lookups, Ordering, lookups_for
from mcp_tools.drf.saving import saving
from mcp_tools.drf.scopeless import ScopelessSerializer
from mcp_tools.drf.viewsets import Actions, options_by_action, register_viewset

Rows = Callable[[Context], models.QuerySet[Any]]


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
    set to, and `defaults` the values that a new row gets whatever the caller sent.
    """
    with blame(f"register_model({model._meta.label})"):
        if isinstance(fields, str) or not fields:
            raise ValueError("list the fields to expose, so that a new column is never one.")
        names = list(dict.fromkeys([model._meta.pk.name, *fields]))
        columns = [column for name in names if (column := _column(model, name))]
        actions = options_by_action(actions)
        if "create" in actions and defaults is None:
            _check_creatable(model, [name for name in names if name not in read_only_fields])
        if search_fields is None:
            search_fields = [each.name for each in columns if _is_text(each)]
        if filter_fields is None:
            filter_fields = [each.name for each in columns if _is_category(each)]
        if range_fields is None:
            range_fields = [each.name for each in columns if _is_quantity(each)]
        unlisted = {*filter_fields, *range_fields, *(related or ())}
        unlisted -= {each.name for each in columns}
        unlisted |= set(read_only_fields) - set(names)
        if unlisted:
            raise ValueError(f"{min(unlisted)!r} must be one of the listed model fields.")
    relations = [each for each in columns if each.is_relation]
    ordering = [each.name for each in columns if each.concrete and not each.is_relation]
    backends = [Lookups, filters.SearchFilter, Ordering] if search_fields else [Lookups, Ordering]
    attributes: dict[str, Any] = {
        "__module__": model.__module__,
        "__doc__": None,
        "queryset": models.QuerySet(model).none(),  # The manager may need a request's scope.
        "serializer_class": _serializer_for(
            model, names, relations, related or {}, read_only_fields
        ),
        "pagination_class": type(
            "Pages", (pagination.PageNumberPagination,), {"page_size": page_size}
        ),
        "filter_backends": backends,
        "search_fields": search_fields,
        "lookups": lookups_for(filter_fields, range_fields),
        "ordering_fields": ordering,
        "listed": fields,
        "prefetched": list(_prefetches(relations)),
        "rows": staticmethod(queryset) if queryset else None,
        "defaults": staticmethod(defaults) if defaults else None,
    }
    viewset = type(f"{model.__name__}Tools", (_ModelTools,), attributes)
    register_viewset(viewset, basename, actions, registry=registry)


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
    parser_classes = [JSONParser]
    renderer_classes = [JSONRenderer]
    versioning_class = None
    request: Any
    queryset: Any
    prefetched: list[str]
    rows: Any
    defaults: Any

    def get_queryset(self) -> models.QuerySet[Any]:
        manager = self.queryset.model._default_manager
        rows: models.QuerySet[Any] = self.rows(self.request.mcp_context) if self.rows else manager
        return rows.all().prefetch_related(*self.prefetched)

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
        with saving(serializer, defaults) as row:
            if self.rows and not self.get_queryset().filter(pk=row.pk).exists():
                raise exceptions.PermissionDenied(
                    "Those values would put the row out of your reach."
                )


def _serializer_for(
    model: Any,
    names: list[str],
    relations: list[Any],
    related: Mapping[str, Rows],
    read_only: Sequence[str],
) -> type[serializers.ModelSerializer[Any]]:
    labels: dict[str, Any] = {}
    for relation in relations:
        many = relation.many_to_many or relation.one_to_many
        source = _attribute_of(relation)
        label = f"{source}_{'names' if many else 'name'}"
        if label not in names:
            labels[label] = serializers.StringRelatedField(
                source=source, many=bool(many), read_only=True
            )

    def get_fields(self: Any) -> Any:
        fields = serializers.ModelSerializer.get_fields(self)
        view, key = self.context["view"], model._meta.pk
        # Saving under another key would make a new row, with only the permission to change.
        if view.action != "create" or (key.name not in view.listed and key.has_default()):
            fields[key.name].read_only, fields[key.name].required = True, False
        if not getattr(view, "swagger_fake_view", False):
            for name, rows in related.items():
                field: Any = getattr(fields[name], "child_relation", fields[name])
                field.queryset = rows(self.context["request"].mcp_context)
        return fields

    # Writing a reverse relation would change rows of another model, under no permission of its.
    reverse = [_attribute_of(each) for each in relations if _is_reverse(each)]
    options = {
        "model": model,
        "fields": [*names, *labels],
        "read_only_fields": [*reverse, *read_only],
    }
    attributes = {"Meta": type("Meta", (), options), "get_fields": get_fields, **labels}
    return type(f"{model.__name__}Serializer", (ScopelessSerializer,), attributes)


def _prefetches(relations: list[Any], prefix: str = "", depth: int = 3) -> Iterator[str]:
    """Each relation, and the foreign keys behind it that its __str__() is seen to follow."""
    for relation in relations:
        name = prefix + _attribute_of(relation)
        yield name
        target = relation.related_model
        used = getattr(getattr(target.__str__, "__code__", None), "co_names", ())
        further = [each for each in target._meta.fields if each.is_relation and each.name in used]
        if depth > 1:
            yield from _prefetches(further, f"{name}__", depth - 1)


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


def _is_reverse(relation: Any) -> bool:
    return isinstance(relation, models.ForeignObjectRel)


def _attribute_of(relation: Any) -> str:
    return str(relation.get_accessor_name() if _is_reverse(relation) else relation.name)
