"""The GraphQL resolvers of artifacts: first the fields that read them, then the mutations.

To log an artifact, the client creates it, asks for upload URLs for its files and its manifest,
uploads them, and then commits it. A mutation is given its `input` argument as `inputs`.
"""

import json
import re
from functools import partial
from typing import Any

from pytest_ddp._wandb.server.executor import (
    Arguments,
    Object,
    RequestRefused,
    UnsupportedQuery,
    connection,
    paginate,
)
from pytest_ddp._wandb.server.objects import (
    Caller,
    file_object,
    project_info,
    run_info,
    upload_target,
)
from pytest_ddp._wandb.server.store import (
    DEFAULT_PROJECT,
    ENTITY,
    MANIFEST,
    MANIFEST_TYPES,
    Artifact,
    Collection,
    Manifest,
    Store,
    new_key,
    now,
)

_DIGEST_ALGORITHM = "MANIFEST_MD5"
#: As a time to live, this means that the artifact has its team's default.
_INHERITED_TTL = -1
#: The keys that versions can be ordered by, in lower case and without underscores.
_VERSION_ORDERS = ("versionindex", "createdat")
_EDITABLE_FIELDS = ("description", "metadata", "ttlDurationSeconds")


def client_id_mapping(caller: Caller, client_id: str) -> Object | None:
    """Find the newest artifact with an id that the client made up, and return the server's id."""
    for artifact in reversed(caller.store.artifacts.values()):
        if client_id in artifact.client_ids:
            return {"serverID": artifact.key}
    return None


def project_fields(caller: Caller, entity: str, project: str) -> Object:
    """Return the fields of a GraphQL `Project` that look up artifacts, collections and types."""
    members = [a for a in caller.store.committed() if a.collection[:2] == (entity, project)]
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
    firsts = {member.collection.name: member for member in members if member.version == 0}

    def find(label: str) -> Artifact | None:
        name, _, alias = label.partition(":")
        first = firsts.get(name)
        return first and caller.store.find_version(first.collection, alias or "latest")

    return {
        "artifact": lambda args: artifact_object(caller, find(args["name"])),
        "artifactCollectionMembership": lambda args: _membership(caller, find(args["name"])),
        "artifactCollection": lambda args: _collection(caller, firsts.get(args["name"])),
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


def artifact_object(caller: Caller, artifact: Artifact | None) -> Object | None:
    """Return an artifact as a GraphQL `Artifact`."""
    if artifact is None:
        return None
    fields, key, runs = artifact.fields, artifact.key, caller.store.runs.values()
    digest = artifact.manifest_digest
    manifest = digest and file_object(caller, key, MANIFEST, digest)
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
        # Its contents.
        "digest": artifact.digest,
        "commitHash": artifact.digest,
        "digestAlgorithm": _DIGEST_ALGORITHM,
        "size": sum(entry.get("size") or 0 for entry in artifact.entries.values()),
        "fileCount": len(artifact.entries),
        "currentManifest": manifest and {"id": key, "file": manifest},
        "files": lambda args: paginate(_files(caller, artifact, args.get("names")), args),
        "filesByManifestEntries": partial(_files_by_entries, caller, artifact),
        # The run that made it, and those that used it.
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


def _collection(caller: Caller, member: Artifact | None) -> Object | None:
    """Return the collection that `member` is a version of, as a GraphQL `ArtifactSequence`."""
    if member is None:
        return None
    entity, project, name = member.collection
    find = partial(caller.store.find_version, member.collection)
    return {
        **_named_object("ArtifactSequence", "name", name),
        "project": project_info(entity, project),
        "description": None,
        "createdAt": member.created_at,
        "updatedAt": member.created_at,
        "defaultArtifactType": {"name": member.type},
        "tags": connection([]),
        "digestAlgorithm": _DIGEST_ALGORITHM,
        "latestArtifact": lambda _: artifact_object(caller, find("latest")),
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
    nodes = [artifact_object(caller, a) for a in caller.store.versions(member.collection)]
    page = paginate(nodes[::-1] if order.startswith("-") else nodes, arguments)
    for edge in page["edges"]:
        edge["version"] = f"v{edge['node']['versionIndex']}"
    return page


def _membership(caller: Caller, artifact: Artifact | None) -> Object | None:
    """Return an artifact's place in its collection, as an `ArtifactCollectionMembership`."""
    if artifact is None or (fields := artifact_object(caller, artifact)) is None:
        return None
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


def create(caller: Caller, inputs: Arguments) -> Object:
    """Add an artifact, or reuse one, and list it among the run's outputs."""
    store = caller.store
    artifact = _find_or_add(store, inputs)
    if inputs.get("digestAlgorithm") not in (None, _DIGEST_ALGORITHM):
        inputs.decline("digestAlgorithm")
    _set_initial_fields(artifact, inputs)
    artifact.client_ids.update(inputs.given("clientID", "sequenceClientID").values())
    artifact.add_tags(_tag_names(inputs.get("tags")))
    store.give_aliases(artifact, _alias_names(artifact, inputs.get("aliases")))
    run = store.find_run(*artifact.collection[:2], inputs.get("runName") or "")
    if run is not None and artifact.key not in run.logged_artifacts:
        run.logged_artifacts.append(artifact.key)
    return {"artifact": artifact_object(caller, artifact)}


def _find_or_add(store: Store, inputs: Arguments) -> Artifact:
    """Return the distributed artifact in progress, a version with equal contents, or a new one."""
    collection = Collection(
        inputs.get("entityName") or ENTITY,
        inputs.get("projectName") or DEFAULT_PROJECT,
        inputs.get("artifactCollectionName") or inputs["artifactCollectionNames"][0],
    )
    kind, digest = inputs["artifactTypeName"], inputs["digest"]
    versions = store.versions(collection)
    if versions and versions[0].type != kind:
        raise RequestRefused(400, f"{collection.name} has the type {versions[0].type}, not {kind}")
    reusable = versions if inputs.get("enableDigestDeduplication") is not False else []
    if distributed_id := inputs.get("distributedID"):
        drafts = [a for a in store.artifacts.values() if a.version is None]
        same = [
            a for a in drafts if (a.collection, a.distributed_id) == (collection, distributed_id)
        ]
    else:
        same = [version for version in reusable if version.digest == digest]
    artifact = (
        same[0] if same else Artifact(new_key(), collection, kind, digest, now(), distributed_id)
    )
    return store.artifacts.setdefault(artifact.key, artifact)


def _set_initial_fields(artifact: Artifact, inputs: Arguments) -> None:
    """Set the plain values of a new artifact. A version that is logged again keeps its own."""
    step, values = inputs.given("historyStep"), inputs.given(*_EDITABLE_FIELDS)
    if artifact.version is None:
        artifact.fields.update(step | values)
        return
    for name, value in values.items():
        if _comparable(name, value) != _comparable(name, artifact.fields.get(name)):
            inputs.decline(name)


def _comparable(name: str, value: Any) -> Any:
    """Return a plain value in a form that does not depend on the order of JSON keys."""
    return json.dumps(json.loads(value or "{}"), sort_keys=True) if name == "metadata" else value


def create_manifest(caller: Caller, inputs: Arguments) -> Object:
    """Note a manifest that an artifact will have, and give the client a URL to upload it to."""
    # The artifact's id already says where it belongs, and the contents are read as they arrive.
    inputs.accept("entityName", "projectName", "runName", "name", "digest")
    store, type_name = caller.store, inputs.get("type") or "FULL"
    if type_name not in MANIFEST_TYPES:
        raise UnsupportedQuery(f"there are no manifests of the type {type_name}")
    base = store.get_artifact(key) if (key := inputs.get("baseArtifactID")) else None
    manifest = Manifest(new_key(), type_name, base)
    store.get_artifact(inputs["artifactID"]).manifests.append(manifest)
    store.manifests[manifest.key] = manifest
    return _manifest_payload(caller, manifest)


def update_manifest(caller: Caller, inputs: Arguments) -> Object:
    """Give the client the upload URL of a manifest that it has announced before."""
    inputs.accept("digest")
    return _manifest_payload(caller, caller.store.manifests[inputs["artifactManifestID"]])


def _manifest_payload(caller: Caller, manifest: Manifest) -> Object:
    file = upload_target(caller, manifest.key, MANIFEST)
    return {"artifactManifest": {"id": manifest.key, "file": file}}


def create_files(caller: Caller, inputs: Arguments) -> Object:
    """Give the client a URL for each file of an artifact."""
    inputs.accept("storageLayout")
    nodes: list[Object] = []
    for spec in inputs["artifactFiles"]:
        # The manifest repeats the digest, and the commit checks that the file has it.
        spec.accept("artifactManifestID", "md5")
        key = caller.store.get_artifact(spec["artifactID"]).key
        target = upload_target(caller, key, spec["name"])
        nodes.append({**target, "uploadMultipartUrls": None, "artifact": {"id": key}})
    return {"files": connection(nodes)}


def commit(caller: Caller, inputs: Arguments) -> Object:
    """Make an artifact the next version of its collection."""
    artifact = caller.store.get_artifact(inputs["artifactID"])
    caller.store.commit(artifact)
    return {"artifact": artifact_object(caller, artifact)}


def update(caller: Caller, inputs: Arguments) -> Object:
    """Change an artifact's plain values and its tags, or replace its aliases."""
    artifact = caller.store.get_artifact(inputs["artifactID"])
    artifact.fields.update(inputs.given(*_EDITABLE_FIELDS))
    artifact.add_tags(_tag_names(inputs.get("tagsToAdd")))
    deleted = _tag_names(inputs.get("tagsToDelete"))
    artifact.tags = [tag for tag in artifact.tags if tag not in deleted]
    if (aliases := inputs.get("aliases")) is not None:
        artifact.aliases = []
        caller.store.give_aliases(artifact, _alias_names(artifact, aliases))
    return {"artifact": artifact_object(caller, artifact)}


def add_aliases(caller: Caller, inputs: Arguments) -> Object:
    """Give an artifact more aliases."""
    artifact = caller.store.get_artifact(inputs["artifactID"])
    caller.store.give_aliases(artifact, _alias_names(artifact, inputs["aliases"]))
    return {"success": True}


def delete_aliases(caller: Caller, inputs: Arguments) -> Object:
    """Take aliases from an artifact."""
    artifact = caller.store.get_artifact(inputs["artifactID"])
    deleted = _alias_names(artifact, inputs["aliases"])
    artifact.aliases = [alias for alias in artifact.aliases if alias not in deleted]
    return {"success": True}


def use(caller: Caller, inputs: Arguments) -> Object:
    """List an artifact among a run's inputs."""
    # The artifact's id already says where it belongs, and no query reads `usedAs` back.
    inputs.accept("artifactEntityName", "artifactProjectName", "usedAs")
    artifact = caller.store.get_artifact(inputs["artifactID"])
    run = caller.named_run(inputs)
    if artifact.key not in run.used_artifacts:
        run.used_artifacts.append(artifact.key)
    return {"artifact": artifact_object(caller, artifact)}


def _tag_names(tags: list[Arguments] | None) -> list[str]:
    return [tag["tagName"] for tag in tags or []]


def _alias_names(artifact: Artifact, aliases: list[Arguments] | None) -> list[str]:
    """Return the names of aliases, which must be meant for the artifact's own collection."""
    entity, project, name = artifact.collection
    own = {"entityName": entity, "projectName": project, "artifactCollectionName": name}
    names = []
    for alias in aliases or []:
        if not alias.given(*own).items() <= own.items():
            raise UnsupportedQuery(f"{name} cannot have an alias in another collection")
        if not re.fullmatch(r"v\d+", alias["alias"]):
            names.append(alias["alias"])
        elif alias["alias"] != f"v{artifact.version}":
            alias.decline("alias")  # It would hide the version of that number.
    return names
