"""These resolvers answer the GraphQL fields that read artifacts, their collections and types."""

import json
from functools import partial

from pytest_ddp._wandb.server.arguments import Arguments
from pytest_ddp._wandb.server.artifacts import MANIFEST, Artifact
from pytest_ddp._wandb.server.caller import Caller, project_info, run_info
from pytest_ddp._wandb.server.errors import UnsupportedQuery
from pytest_ddp._wandb.server.executor import Object, connection, paginate
from pytest_ddp._wandb.server.file_fields import file_object

DIGEST_ALGORITHM = "MANIFEST_MD5"
#: As a time to live, this means that the artifact has its team's default.
_INHERITED_TTL = -1
#: The keys that versions can be ordered by, in lower case and without underscores.
_VERSION_ORDERS = ("versionindex", "createdat")


def client_id_mapping(caller: Caller, client_id: str) -> Object | None:
    """Find the newest artifact with an id that the client made up, and return the server's id."""
    for artifact in reversed(caller.store.artifacts.values()):
        if client_id in artifact.client_ids:
            return {"serverID": artifact.key}
    return None


def project_fields(caller: Caller, entity: str, project: str) -> Object:
    """Return the fields of a GraphQL `Project` that look up artifacts, collections and types."""
    members = caller.store.committed(entity, project)
    types = {
        name: [member for member in members if member.type == name]
        for name in dict.fromkeys(member.type for member in members)
    }
    return {
        **_lookup_fields(caller, members),
        "artifactType": lambda args: _type(caller, types.get(args["name"], [])),
        "artifactTypes": lambda args: paginate([_type(caller, m) for m in types.values()], args),
    }


def _lookup_fields(caller: Caller, members: list[Artifact]) -> Object:
    """Return the fields that look among `members`, the artifacts of one project or one type."""
    firsts = {member.name: member for member in members if member.version == 0}

    def find(label: str) -> Artifact | None:
        first = firsts.get(label.partition(":")[0])
        return first and caller.store.find_artifact(first.entity, first.project, label)

    def collection(arguments: Arguments) -> Object | None:
        first = firsts.get(arguments["name"])
        return None if first is None else _collection(caller, first)

    return {
        "artifact": lambda args: optional_artifact_object(caller, find(args["name"])),
        "artifactCollectionMembership": lambda args: _membership(caller, find(args["name"])),
        "artifactCollection": collection,
        "artifactCollections": lambda args: paginate(
            [_collection(caller, first) for first in firsts.values()], args
        ),
    }


def _type(caller: Caller, members: list[Artifact]) -> Object | None:
    """Return the type that `members` share as a GraphQL `ArtifactType`; None if there are none."""
    if not members:
        return None
    return {
        **_named_object("ArtifactType", "name", members[0].type),
        "description": None,
        "createdAt": members[0].created_at,
        **_lookup_fields(caller, members),
    }


def optional_artifact_object(caller: Caller, artifact: Artifact | None) -> Object | None:
    return None if artifact is None else artifact_object(caller, artifact)


def artifact_object(caller: Caller, artifact: Artifact) -> Object:
    """Return an artifact as a GraphQL `Artifact`."""
    fields = artifact.fields
    ttl = fields.get("ttlDurationSeconds") or _INHERITED_TTL
    return {
        "__typename": "Artifact",
        "id": artifact.key,
        "state": "PENDING" if artifact.version is None else "COMMITTED",
        "versionIndex": artifact.version,
        **{name: fields.get(name) for name in ("description", "metadata", "historyStep")},
        "createdAt": artifact.created_at,
        "updatedAt": artifact.created_at,
        "ttlDurationSeconds": ttl,
        "ttlIsInherited": ttl == _INHERITED_TTL,
        "tags": [_named_object("Tag", "name", tag) for tag in artifact.tags],
        "artifactType": {"name": artifact.type},
        "artifactSequence": lambda _: _collection(caller, artifact),
        "artifactMemberships": lambda args: paginate([_membership(caller, artifact)], args),
        "aliases": lambda _: _aliases(caller, artifact),
        **_content_fields(caller, artifact),
        **_lineage_fields(caller, artifact),
    }


def _content_fields(caller: Caller, artifact: Artifact) -> Object:
    """Return the fields of an `Artifact` that describe its files."""
    digest = artifact.manifest_digest
    manifest = digest and file_object(caller, artifact.key, MANIFEST, digest)
    return {
        "digest": artifact.digest,
        "commitHash": artifact.digest,
        "digestAlgorithm": DIGEST_ALGORITHM,
        "size": sum(entry.get("size") or 0 for entry in artifact.entries.values()),
        "fileCount": len(artifact.entries),
        "currentManifest": manifest and {"id": artifact.key, "file": manifest},
        "files": lambda args: paginate(_files(caller, artifact, args.get("names")), args),
        "filesByManifestEntries": partial(_files_by_entries, caller, artifact),
    }


def _lineage_fields(caller: Caller, artifact: Artifact) -> Object:
    """Return the fields of an `Artifact` that name the run that made it and those that used it."""
    runs, key = caller.store.runs.values(), artifact.key
    return {
        "createdBy": lambda _: next((run_info(r) for r in runs if key in r.logged_artifacts), None),
        "usedBy": lambda args: paginate(
            [run_info(run) for run in runs if key in run.used_artifacts], args
        ),
    }


def _files(caller: Caller, artifact: Artifact, names: list[str] | None) -> list[Object]:
    """Return an artifact's stored files as GraphQL `File`s; given `names`, only those."""
    return [
        file_object(caller, artifact.key, name, digest)
        for name, digest in artifact.files.items()
        if not names or name in names
    ]


def _files_by_entries(caller: Caller, artifact: Artifact, arguments: Arguments) -> Object:
    """Return the files for entries of a manifest. Their names are enough to find them here."""
    arguments.accept("storageLayout", "manifestVersion")
    entries = arguments["entries"]
    for entry in entries:
        entry.accept("digest", "birthArtifactID", "size", "storageRegion")
    return connection(_files(caller, artifact, [entry["name"] for entry in entries]))


def _collection(caller: Caller, member: Artifact) -> Object:
    """Return the collection that `member` is a version of, as a GraphQL `ArtifactSequence`."""

    def find(alias: str) -> Artifact | None:
        return caller.store.find_artifact(member.entity, member.project, f"{member.name}:{alias}")

    return {
        **_named_object("ArtifactSequence", "name", member.name),
        "project": project_info(member.entity, member.project),
        "description": None,
        "createdAt": member.created_at,
        "updatedAt": member.created_at,
        "defaultArtifactType": {"name": member.type},
        "tags": connection([]),
        "digestAlgorithm": DIGEST_ALGORITHM,
        "latestArtifact": lambda _: optional_artifact_object(caller, find("latest")),
        "artifactMembership": lambda args: _membership(caller, find(args["aliasName"])),
        "artifacts": partial(_versions, caller, member),
    }


def _versions(caller: Caller, member: Artifact, arguments: Arguments) -> Object:
    """Return a page of a collection's committed versions, by default with the newest first."""
    filters = arguments.get("filters") or "{}"
    if json.loads(filters) not in ({}, {"state": "COMMITTED"}):
        raise UnsupportedQuery(f"artifacts cannot be filtered with {filters}")
    order = arguments.get("order") or "-versionIndex"
    if order.lstrip("+-").replace("_", "").lower() not in _VERSION_ORDERS:
        raise UnsupportedQuery(
            f"artifacts cannot be ordered by {order}; use versionIndex or createdAt"
        )
    versions = caller.store.versions(member.entity, member.project, member.name)
    nodes = [artifact_object(caller, version) for version in versions]
    page = paginate(nodes[::-1] if order.startswith("-") else nodes, arguments)
    for edge in page["edges"]:
        edge["version"] = f"v{edge['node']['versionIndex']}"
    return page


def _membership(caller: Caller, artifact: Artifact | None) -> Object | None:
    """Return an artifact's place in its collection, as an `ArtifactCollectionMembership`."""
    if artifact is None:
        return None
    fields = artifact_object(caller, artifact)
    return {
        **{name: fields[name] for name in ("id", "versionIndex", "createdAt", "aliases", "files")},
        "__typename": "ArtifactCollectionMembership",
        "aliasesConnection": lambda args: paginate(_aliases(caller, artifact), args),
        "artifactCollection": fields["artifactSequence"],
        "artifact": fields,
    }


def _aliases(caller: Caller, artifact: Artifact) -> list[Object]:
    """Return a committed artifact's aliases. Its version, such as "v0", is one of them."""
    if artifact.version is None:
        return []
    collection = _collection(caller, artifact)
    return [
        {**_named_object("ArtifactAlias", "alias", alias), "artifactCollection": collection}
        for alias in [*artifact.aliases, f"v{artifact.version}"]
    ]


def _named_object(typename: str, field: str, name: str) -> Object:
    """Return an object that has only a name, which also serves as its id."""
    return {"__typename": typename, "id": name, field: name}
