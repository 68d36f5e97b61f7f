from hypothesis import given, settings
from hypothesis import strategies as st
from jsonschema import Draft202012Validator as Validator

from mcp_tools.protocol.schemas import portable, simplify, subschemas

NAMES = st.sampled_from(["a", "title", "$ref"])
SCALARS = st.sampled_from([None, True, 0, 1, 2.5, "", "a"])
VALUES = st.recursive(
    SCALARS,
    lambda inner: st.lists(inner, max_size=2) | st.dictionaries(NAMES, inner, max_size=2),
    max_leaves=4,
)
TYPES = st.sampled_from(["string", "integer", "number", "boolean", "null", "array", "object"])
PLAIN = {
    "type": TYPES,
    "title": st.just("Title"),
    "enum": st.lists(SCALARS, min_size=1, max_size=3),
    "const": SCALARS,
    "exclusiveMinimum": st.integers(0, 1),
    "minLength": st.just(1),
    "required": st.lists(NAMES, max_size=1),
}


def schemas(**more):
    def few(keywords):
        chosen = st.lists(st.sampled_from(sorted(keywords)), max_size=3, unique=True)
        return chosen.flatmap(lambda keys: st.fixed_dictionaries({k: keywords[k] for k in keys}))

    def nest(inner):
        return few(
            PLAIN
            | more
            | {
                "anyOf": st.tuples(inner, inner | st.just({"type": "null"})).map(list),
                "allOf": st.lists(inner, min_size=1, max_size=2),
                "items": inner,
                "properties": st.dictionaries(NAMES, inner, max_size=2),
                "additionalProperties": st.booleans() | inner,
            }
        )

    return st.recursive(few(PLAIN | more), nest, max_leaves=4)


NODE = {"type": "object", "properties": {"a": {"$ref": "#/$defs/Node"}}}
REFERENCES = st.sampled_from(["#/$defs/Plain", "#/$defs/Node"])


@settings(max_examples=300)
@given(schemas(**{"$ref": REFERENCES}), schemas(), st.lists(VALUES, min_size=8, max_size=8))
def test_simplifying_never_changes_which_values_are_accepted(schema, definition, values):
    schema = {**schema, "$defs": {"Plain": definition, "Node": NODE}}
    plain = simplify(schema)
    for value in [*values, None, True, 0, 1, "", "a"]:
        assert Validator(plain).is_valid(value) == Validator(schema).is_valid(value), value
    assert all(
        "title" not in node and "Plain" not in node.get("$ref", "") for node in subschemas(plain)
    )


@given(schemas())
def test_a_portable_schema_holds_nothing_that_clients_refuse(schema):
    for node in subschemas(portable(simplify(schema))):
        assert not isinstance(node.get("type"), list) and "exclusiveMinimum" not in node
        assert all(isinstance(value, str) for value in node.get("enum", ()))
