"""Describing a model's fields without using its manager, which may need a request's scope."""

import copy
from typing import Any

from rest_framework import serializers

# DRF finds a field's conditional constraints by its name, and builds a queryset for each.
UNNAMED = ""


class ScopelessSerializer(serializers.ModelSerializer[Any]):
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
