"""This module executes GraphQL without a schema.

A schema would reject every field that a newer client adds. Instead, an object is a dict, and a
field's value is either data or a function of the field's arguments. A field that an object lacks,
and an argument that no function reads, are noted for the list of unanswered requests.
"""

from collections.abc import Iterator, Sequence
from functools import lru_cache
from typing import Any

import graphql
from graphql import FieldNode, FragmentDefinitionNode, FragmentSpreadNode, SelectionSetNode
from graphql.utilities import get_operation_ast, value_from_ast_untyped

from pytest_ddp._wandb.server.arguments import Arguments
from pytest_ddp._wandb.server.errors import RequestRefused, UnsupportedQuery

Object = dict[str, Any]

#: Maps a type to the interface that it implements, where the client's fragments name that.
_INTERFACES = {"ArtifactSequence": "ArtifactCollection"}


@lru_cache(maxsize=256)
def _parse(query: str) -> graphql.DocumentNode:
    try:
        return graphql.parse(query, no_location=True)
    except graphql.GraphQLError as error:
        raise RequestRefused(400, f"the query is not GraphQL: {error.message}") from None


class Operation:
    """One GraphQL query or mutation, parsed from the JSON body of a request."""

    def __init__(self, request: dict[str, Any]) -> None:
        document = _parse(request["query"])
        node = get_operation_ast(document, request.get("operationName") or None)
        if node is None:
            raise RequestRefused(
                400, "the request does not say which operation to run; name one in operationName"
            )
        self._node = node
        self._fragments = {
            part.name.value: part
            for part in document.definitions
            if isinstance(part, FragmentDefinitionNode)
        }
        defaults = {
            definition.variable.name.value: value_from_ast_untyped(definition.default_value)
            for definition in node.variable_definitions or ()
            if definition.default_value
        }
        self._variables = defaults | (request.get("variables") or {})
        self.name = node.name.value if node.name else "an anonymous operation"
        self.is_mutation = node.operation is graphql.OperationType.MUTATION
        #: The paths of the nested fields that the server lacks, and so answered with null.
        self._unknown_fields: set[str] = set()
        self._unknown_directives: set[str] = set()
        #: The path and the arguments of each field that was resolved and that had arguments.
        self._calls: list[tuple[str, Arguments]] = []

    def execute(self, root: Object) -> Object:
        """Return the operation's data, starting from the fields of `root`.

        An unknown field of `root` raises `UnsupportedQuery` before anything has run. An unknown
        field further down is answered with null.
        """
        for field in self._collect_fields(self._node.selection_set, root):
            if field.name.value not in root:
                raise UnsupportedQuery(
                    f"there is no {field.name.value} here (the mock server does not implement it)"
                )
        result: Object = self._complete(root, [self._node.selection_set], "")
        return result

    def omissions(self) -> list[str]:
        """Describe each part of the operation that `execute` did not honour."""
        ignored = {f"{path}({name})" for path, call in self._calls for name in call.ignored()}
        return [
            *(f"the field {path} was answered with null" for path in sorted(self._unknown_fields)),
            *(f"the argument {path} was ignored" for path in sorted(ignored)),
            *(f"the directive @{name} was ignored" for name in sorted(self._unknown_directives)),
        ]

    def _complete(self, value: Any, selections: list[SelectionSetNode], path: str) -> Any:
        """Reduce a value to the selected fields, recursively. A scalar is returned as it is."""
        if value is None or not selections:
            return value
        if isinstance(value, list):
            return [self._complete(item, selections, path) for item in value]
        grouped: dict[str, list[FieldNode]] = {}
        for selection in selections:
            for field in self._collect_fields(selection, value):
                grouped.setdefault((field.alias or field.name).value, []).append(field)
        return {key: self._resolve(value, fields, path) for key, fields in grouped.items()}

    def _resolve(self, parent: Object, fields: list[FieldNode], path: str) -> Any:
        """Return the value of one field, which `fields` may select several times."""
        name = fields[0].name.value
        if name not in parent:
            self._unknown_fields.add(path + name)
            return None
        value, arguments = parent[name], Arguments(self._arguments(fields[0]))
        if fields[0].arguments:
            self._calls.append((path + name, arguments))
        if callable(value):
            value = value(arguments)
        selections = [field.selection_set for field in fields if field.selection_set]
        return self._complete(value, selections, f"{path}{name}.")

    def _collect_fields(self, selections: SelectionSetNode, parent: Object) -> Iterator[FieldNode]:
        """Yield the selected fields, with those of each fragment that applies to `parent`.

        Every fragment applies to an object that has no `__typename`.
        """
        for selection in filter(self._is_included, selections.selections):
            if isinstance(selection, FieldNode):
                yield selection
                continue
            fragment: Any = selection
            if isinstance(selection, FragmentSpreadNode):
                fragment = self._fragments[selection.name.value]
            typename = parent.get("__typename")
            wanted = fragment.type_condition.name.value if fragment.type_condition else typename
            if typename is None or wanted in (typename, _INTERFACES.get(typename)):
                yield from self._collect_fields(fragment.selection_set, parent)

    def _is_included(self, selection: Any) -> bool:
        """Return whether the `@include` and `@skip` directives keep a selection."""
        conditions = {
            directive.name.value: self._arguments(directive).get("if")
            for directive in selection.directives or ()
        }
        self._unknown_directives |= conditions.keys() - {"include", "skip"}
        return bool(conditions.get("include", True)) and not conditions.get("skip")

    def _arguments(self, node: Any) -> dict[str, Any]:
        """Return the arguments of a field or a directive, with the variables filled in."""
        return {
            argument.name.value: _undefined_to_none(
                value_from_ast_untyped(argument.value, self._variables)
            )
            for argument in node.arguments or ()
        }


def connection(nodes: Sequence[Object | None]) -> Object:
    """Return all of `nodes` as a GraphQL connection."""
    return paginate(nodes, Arguments({}))


def paginate(nodes: Sequence[Object | None], arguments: Arguments) -> Object:
    """Return the page of `nodes` that `first` and `after` ask for, as a GraphQL connection."""
    start = int(arguments.get("after") or 0)
    page = nodes[start:][: arguments.get("first")]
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


def _undefined_to_none(value: Any) -> Any:
    """Replace `graphql.Undefined`, the value of a variable that was not sent, at any depth."""
    if isinstance(value, dict):
        return {key: _undefined_to_none(item) for key, item in value.items()}
    if isinstance(value, list):
        return [_undefined_to_none(item) for item in value]
    return None if value is graphql.Undefined else value
