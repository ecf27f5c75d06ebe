"""Executing GraphQL without a schema.

graphql-core's executor needs a schema, which would reject every field that a newer client adds. So
it only parses here. An object is a dict, and a field's value is either data or a *resolver*: a
function of the field's `Arguments`. A field that an object lacks, and an argument that no resolver
reads, are noted for the list of unanswered requests.
"""

import json
from collections.abc import Iterator, Sequence
from functools import lru_cache
from typing import Any

import graphql
from graphql import FieldNode, FragmentDefinitionNode, FragmentSpreadNode, SelectionSetNode
from graphql.utilities import get_operation_ast, value_from_ast_untyped

Object = dict[str, Any]

#: Maps a type to the interface that it implements, where the client's fragments name that.
_INTERFACES = {"ArtifactSequence": "ArtifactCollection"}


class RequestRefused(Exception):
    """The request is at fault, and is answered with a 4xx status."""

    def __init__(self, status: int, reason: str) -> None:
        super().__init__(reason)
        self.status = status


class UnsupportedQuery(Exception):
    """A valid GraphQL request asks for something that this server does not implement."""


class Arguments:
    """The arguments of a field, or the entries of an input object, with a note of those read.

    An input object among the values, also one in a list, is an `Arguments` in its turn.
    """

    def __init__(self, values: dict[str, Any]) -> None:
        self._values = {name: _tracked(value) for name, value in values.items()}
        # The client relies on this one only to match a reply to its request, which HTTP does.
        self._read = {"clientMutationId"}

    def __getitem__(self, name: str) -> Any:
        self._read.add(name)
        return self._values[name]

    def get(self, name: str) -> Any:
        self._read.add(name)
        return self._values.get(name)

    def given(self, *names: str) -> dict[str, Any]:
        """Return the values of those of `names` that are not null."""
        return {name: value for name in names if (value := self.get(name)) is not None}

    def decoded(self, name: str) -> list["Arguments"]:
        """Parse a list of JSON texts, so that the entries of each are tracked too."""
        self._values[name] = [Arguments(json.loads(text)) for text in self[name]]
        return list(self._values[name])

    def accept(self, *names: str) -> None:
        """Count these as honoured, because no value of theirs could change an answer."""
        self._read.update(names)

    def decline(self, name: str) -> None:
        """Count an argument as not honoured, although it has been read."""
        self._read.discard(name)

    def ignored(self) -> Iterator[str]:
        """Yield the dotted name of each value that asks for something and has not been read."""
        for name, value in self._values.items():
            if name in self._read:
                yield from (f"{name}.{inner}" for inner in _ignored_within(value))
            elif value not in (None, "", []):
                yield name


def _tracked(value: Any) -> Any:
    if isinstance(value, list):
        return [_tracked(item) for item in value]
    if value is graphql.Undefined:  # A variable that was not sent.
        return None
    return Arguments(value) if isinstance(value, dict) else value


def _ignored_within(value: Any) -> Iterator[str]:
    if isinstance(value, Arguments):
        yield from value.ignored()
    elif isinstance(value, list):
        for item in value:
            yield from _ignored_within(item)


@lru_cache(maxsize=256)
def _parse(query: str) -> graphql.DocumentNode:
    try:
        return graphql.parse(query, no_location=True)
    except graphql.GraphQLError as error:
        raise RequestRefused(400, f"the query is not GraphQL: {error.message}") from None


class GraphqlOperation:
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
        value, arguments = parent[name], self._arguments(fields[0])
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

    def _arguments(self, node: Any) -> Arguments:
        """Return the arguments of a field or a directive, with the variables filled in."""
        given = node.arguments or ()
        return Arguments(
            {pair.name.value: value_from_ast_untyped(pair.value, self._variables) for pair in given}
        )


def connection(nodes: Sequence[Object | None]) -> Object:
    """Return all of `nodes` as a GraphQL connection."""
    return paginate(nodes, Arguments({}))


def paginate(nodes: Sequence[Object | None], arguments: Arguments) -> Object:
    """Return the page of `nodes` that `first` and `after` ask for, as a GraphQL connection."""
    start = int(arguments.get("after") or 0)
    page = nodes[start:][: arguments.get("first")]
    end = start + len(page)
    edges = [{"node": node, "cursor": str(n)} for n, node in enumerate(page, start + 1)]
    info = {"__typename": "PageInfo", "endCursor": str(end), "hasNextPage": end < len(nodes)}
    return {"totalCount": len(nodes), "edges": edges, "pageInfo": info}
