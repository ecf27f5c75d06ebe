"""Executing GraphQL without a schema, which would reject every field that a client adds.

An object is a dict. A field's value is data, or a function of the field's arguments.
"""

from collections.abc import Iterator
from functools import lru_cache
from typing import Any

import graphql
from graphql import FieldNode, FragmentDefinitionNode, FragmentSpreadNode, SelectionSetNode
from graphql.utilities import get_operation_ast, value_from_ast_untyped

from pytest_ddp._wandb.server.errors import Refusal, Unanswerable

Object = dict[str, Any]

#: The interfaces that fragments name, by the types that implement them.
_INTERFACES = {"ArtifactSequence": "ArtifactCollection"}


@lru_cache(maxsize=256)
def _parse(query: str) -> graphql.DocumentNode:
    try:
        return graphql.parse(query, no_location=True)
    except graphql.GraphQLError as error:
        raise Refusal(400, f"the query is not GraphQL: {error.message}") from None


class Operation:
    def __init__(self, request: dict[str, Any]) -> None:
        document = _parse(request["query"])
        node = get_operation_ast(document, request.get("operationName") or None)
        if node is None:
            raise Refusal(400, "the request does not say which operation to run")
        self._node = node
        self._fragments = {
            part.name.value: part
            for part in document.definitions
            if isinstance(part, FragmentDefinitionNode)
        }
        self._variables = {
            definition.variable.name.value: value_from_ast_untyped(definition.default_value)
            for definition in node.variable_definitions or ()
            if definition.default_value
        } | (request.get("variables") or {})
        self.name = node.name.value if node.name else "an anonymous operation"
        self.is_mutation = node.operation is graphql.OperationType.MUTATION
        #: The paths of the fields that were answered with null for want of an answer.
        self.unknown_fields: set[str] = set()

    def execute(self, root: Object) -> Object:
        for field in self._fields(self._node.selection_set, root):
            if field.name.value not in root:
                raise Unanswerable(f"there is no {field.name.value} here")
        result: Object = self._complete(root, [self._node.selection_set], "")
        return result

    def _complete(self, value: Any, selections: list[SelectionSetNode], path: str) -> Any:
        if value is None or not selections:
            return value
        if isinstance(value, list):
            return [self._complete(item, selections, path) for item in value]
        grouped: dict[str, list[FieldNode]] = {}
        for selection in selections:
            for field in self._fields(selection, value):
                grouped.setdefault((field.alias or field.name).value, []).append(field)
        return {key: self._resolve(value, fields, path) for key, fields in grouped.items()}

    def _resolve(self, parent: Object, fields: list[FieldNode], path: str) -> Any:
        name = fields[0].name.value
        if name not in parent:
            self.unknown_fields.add(path + name)
        value = parent.get(name)
        if callable(value):
            value = value(self._arguments(fields[0]))
        selections = [field.selection_set for field in fields if field.selection_set]
        return self._complete(value, selections, f"{path}{name}.")

    def _fields(self, selections: SelectionSetNode, parent: Object) -> Iterator[FieldNode]:
        for selection in filter(self._is_included, selections.selections):
            if isinstance(selection, FieldNode):
                yield selection
                continue
            fragment: Any = selection
            if isinstance(selection, FragmentSpreadNode):
                fragment = self._fragments[selection.name.value]
            own = parent.get("__typename")
            wanted = fragment.type_condition.name.value if fragment.type_condition else own
            if own is None or wanted in (own, _INTERFACES.get(own)):
                yield from self._fields(fragment.selection_set, parent)

    def _is_included(self, selection: Any) -> bool:
        conditions = {
            d.name.value: self._arguments(d).get("if") for d in selection.directives or ()
        }
        return bool(conditions.get("include", True)) and not conditions.get("skip")

    def _arguments(self, node: Any) -> dict[str, Any]:
        return {
            argument.name.value: _defined(value_from_ast_untyped(argument.value, self._variables))
            for argument in node.arguments or ()
        }


def connection(nodes: list[Object], arguments: dict[str, Any]) -> Object:
    """One page of `nodes`."""
    start = int(arguments.get("after") or 0)
    page = nodes[start : start + (arguments.get("first") or len(nodes))]
    end = start + len(page)
    return {
        "totalCount": len(nodes),
        "edges": [{"node": node, "cursor": str(n)} for n, node in enumerate(page, start + 1)],
        "pageInfo": {
            "__typename": "PageInfo",
            "endCursor": str(end),
            "hasNextPage": end < len(nodes),
        },
    }


def _defined(value: Any) -> Any:
    if isinstance(value, dict):
        return {key: _defined(item) for key, item in value.items()}
    if isinstance(value, list):
        return [_defined(item) for item in value]
    return None if value is graphql.Undefined else value
