"""Find, with DuckDB's parser, which tables a query reads and what it does with each column."""

import json
from collections.abc import Iterator
from dataclasses import dataclass, field
from typing import Any

import duckdb

OFFLINE = {"autoinstall_known_extensions": False, "autoload_known_extensions": False}
WHOLE_NUMBER_IN_QUERY, TEXT_IN_QUERY = "(a whole number)", "(a text)"

_ORDERINGS = ("COMPARE_BETWEEN", "COMPARE_NOT_BETWEEN", "COMPARE_LESSTHAN", "COMPARE_GREATERTHAN")
_EQUALITIES = ("COMPARE_EQUAL", "COMPARE_NOTEQUAL", "COMPARE_IN", "COMPARE_NOT_IN", "COMPARE_DISTINCT", "COMPARE_NOT_D")
_ORDERING_FUNCTIONS = ("min", "max", "least", "greatest")

Node = dict[str, Any]


@dataclass
class QueryParts:
    """Columns go by their names in lower case, whichever table they are of."""

    tables: dict[tuple[str, str], None] = field(default_factory=dict)  # schema and name, in order
    computed: set[str] = field(default_factory=set)  # those that the query does more with than return
    ordered: set[str] = field(default_factory=set)  # those that it sorts or compares by size, as they are
    equated: set[tuple[str, str]] = field(default_factory=set)  # each with the column or constant that it must equal


def parse(query: str) -> QueryParts:
    """Take a query apart. One that does not parse has no parts, and fails when it is run."""
    with duckdb.connect(config={**OFFLINE}) as connection:
        ((text,),) = connection.execute("SELECT json_serialize_sql(?)", [query]).fetchall()
    nodes: list[Node] = []
    tree = json.loads(text, object_hook=lambda node: nodes.append(node) or node)  # type: ignore[func-returns-value]
    returned = [id(item) for one in tree.get("statements", []) for item in one["node"].get("select_list", [])]
    parts = QueryParts()
    for node in nodes:
        _add(node, parts, is_returned=id(node) in returned)
    for node in nodes:  # what is done to an alias is done to its column
        for names in (parts.computed, parts.ordered):
            if str(node.get("alias")).lower() in names:
                names.update(_operands(node))
    return parts


def _add(node: Node, parts: QueryParts, *, is_returned: bool) -> None:
    kind = str(node.get("type"))
    if kind == "BASE_TABLE":
        parts.tables[node["schema_name"], node["table_name"]] = None
    elif kind == "COLUMN_REF" and not is_returned:
        parts.computed.update(_operands(node))
    elif kind == "JOIN":
        names = [name.lower() for name in node["using_columns"]]
        parts.computed.update(names)
        parts.equated.update((name, name) for name in names)
    elif kind.startswith(_ORDERINGS) or node.get("function_name") in _ORDERING_FUNCTIONS or "null_order" in node:
        parts.ordered.update(name for child in _children(node) for name in _operands(child))
    elif kind.startswith(_EQUALITIES):
        first, *others = ([*_operands(child)] for child in _children(node))
        for pair in ((one, other) for one in first for names in others for other in names):
            parts.equated |= {pair, pair[::-1]}


def _children(node: Node) -> Iterator[Node]:
    """Yield the expressions directly within a node."""
    for value in node.values():
        for child in value if isinstance(value, list) else [value]:
            if isinstance(child, dict):
                yield from [child] if "class" in child else _children(child)


def _operands(node: Node) -> Iterator[str]:
    """Yield the columns and constants whose values an expression gives unchanged."""
    if node.get("type") == "COLUMN_REF":
        yield node["column_names"][-1].lower()
    elif node.get("type") == "OPERATOR_COALESCE":
        for child in _children(node):
            yield from _operands(child)
    elif node.get("type") == "VALUE_CONSTANT" and (literal := node.get("literal", {})).get("text"):
        yield WHOLE_NUMBER_IN_QUERY if literal["kind"] == "INTEGER" else TEXT_IN_QUERY
