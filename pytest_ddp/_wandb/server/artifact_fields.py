"""These resolvers answer the GraphQL fields that write and read artifacts.

To log an artifact, the client creates it, asks for upload URLs for its files and its manifest,
uploads them, and then commits it. Each mutation here is given its `input` argument as `inputs`.
"""

from pytest_ddp._wandb.server.caller import Caller, file_name_fields, project_info
from pytest_ddp._wandb.server.errors import checked_name
from pytest_ddp._wandb.server.executor import Arguments, Object, paginate
from pytest_ddp._wandb.server.store import (
    DEFAULT_PROJECT,
    ENTITY,
    MANIFEST,
    MANIFEST_SUFFIX,
    Artifact,
)


def create(caller: Caller, inputs: Arguments) -> Object:
    """Add an artifact, or reuse an equal version, and list it among the run's outputs."""
    store = caller.store
    entity, project = (
        inputs.get("entityName") or ENTITY,
        inputs.get("projectName") or DEFAULT_PROJECT,
    )
    name = inputs.get("artifactCollectionName") or inputs["artifactCollectionNames"][0]
    artifact = store.add_artifact(entity, project, name, inputs)
    run = store.find_run(entity, project, inputs.get("runName") or "")
    if run is not None and artifact.key not in run.logged_artifacts:
        run.logged_artifacts.append(artifact.key)
    return {"artifact": artifact_object(caller, artifact)}


def create_manifest(caller: Caller, inputs: Arguments) -> Object:
    """Give the client the URL to which it uploads an artifact's manifest."""
    key = caller.store.get_artifact(inputs.get("artifactID") or inputs["artifactManifestID"]).key
    url = caller.upload_url(key + MANIFEST_SUFFIX, MANIFEST)
    file = {
        "id": key,
        "name": MANIFEST,
        "displayName": MANIFEST,
        "uploadUrl": url,
        "uploadHeaders": [],
    }
    return {"artifactManifest": {"id": key, "file": file}}


def create_files(caller: Caller, inputs: Arguments) -> Object:
    """Note the files that an artifact will have, and give the client a URL to upload each to."""
    nodes: list[Object] = []
    for spec in inputs["artifactFiles"]:
        artifact, name = caller.store.get_artifact(spec["artifactID"]), checked_name(spec["name"])
        artifact.files.setdefault(name, None)
        nodes.append(
            {
                **file_name_fields(name),
                "uploadUrl": caller.upload_url(artifact.key, name),
                "uploadHeaders": [],
                "uploadMultipartUrls": None,
                "artifact": {"id": artifact.key},
            }
        )
    return {"files": paginate(nodes, {})}


def commit(caller: Caller, inputs: Arguments) -> Object:
    """Make an artifact the next version of its collection."""
    artifact = caller.store.get_artifact(inputs["artifactID"])
    caller.store.commit(artifact)
    return {"artifact": artifact_object(caller, artifact)}


def update(caller: Caller, inputs: Arguments) -> Object:
    """Change an artifact's metadata or description, or give it more aliases."""
    artifact = caller.store.get_artifact(inputs["artifactID"])
    artifact.fields.update({k: inputs[k] for k in ("metadata", "description") if inputs.get(k)})
    if inputs.get("aliases"):
        caller.store.give_aliases(artifact, [entry["alias"] for entry in inputs["aliases"]])
    return {"artifact": artifact_object(caller, artifact)}


def use(caller: Caller, inputs: Arguments) -> Object:
    """List an artifact among a run's inputs."""
    artifact = caller.store.get_artifact(inputs["artifactID"])
    run = caller.named_run(inputs)
    if artifact.key not in run.used_artifacts:
        run.used_artifacts.append(artifact.key)
    return {"artifact": artifact_object(caller, artifact)}


def client_id_mapping(caller: Caller, client_id: str) -> Object | None:
    """Find the newest artifact with an id that the client made up, and return the server's id."""
    for artifact in reversed(caller.store.artifacts.values()):
        if client_id in (artifact.fields.get("clientID"), artifact.fields.get("sequenceClientID")):
            return {"serverID": artifact.key}
    return None


def project_fields(caller: Caller, entity: str, project: str) -> Object:
    """Return the fields of a GraphQL `Project` that look up artifacts and their collections."""

    def find(label: str) -> Artifact | None:
        return caller.store.find_artifact(entity, project, label)

    def collection(arguments: Arguments) -> Object | None:
        versions = caller.store.versions(entity, project, arguments["name"])
        return _collection(caller, versions[0]) if versions else None

    return {
        "artifact": lambda args: optional_artifact_object(caller, find(args["name"])),
        "artifactCollectionMembership": lambda args: _membership(caller, find(args["name"])),
        "artifactCollection": collection,
        "artifactType": lambda args: {"name": args["name"], "artifactCollection": collection},
    }


def optional_artifact_object(caller: Caller, artifact: Artifact | None) -> Object | None:
    return None if artifact is None else artifact_object(caller, artifact)


def artifact_object(caller: Caller, artifact: Artifact) -> Object:
    """Return an artifact as a GraphQL `Artifact`."""
    fields, blobs = artifact.fields, caller.store.blobs
    manifests = caller.file_objects(artifact.manifest, None)
    return {
        "__typename": "Artifact",
        "id": artifact.key,
        "state": "PENDING" if artifact.version is None else "COMMITTED",
        "versionIndex": artifact.version,
        **{name: fields.get(name) for name in ("description", "metadata", "historyStep")},
        "digest": fields["digest"],
        "commitHash": fields["digest"],
        "createdAt": artifact.created_at,
        "updatedAt": artifact.created_at,
        "digestAlgorithm": fields.get("digestAlgorithm") or "MANIFEST_MD5",
        "ttlDurationSeconds": fields.get("ttlDurationSeconds") or -1,
        "ttlIsInherited": False,
        "tags": [_named_object("Tag", "name", tag["tagName"]) for tag in fields.get("tags") or []],
        "size": sum(len(blobs[digest]) for digest in artifact.files.values() if digest),
        "fileCount": len(artifact.files),
        "artifactType": {"name": fields["artifactTypeName"]},
        "artifactSequence": lambda _: _collection(caller, artifact),
        "aliases": lambda _: _aliases(caller, artifact),
        "currentManifest": {"id": artifact.key, "file": manifests[0]} if manifests else None,
        "files": lambda args: _files(caller, artifact, args),
        "filesByManifestEntries": lambda args: _files(
            caller, artifact, {"names": [entry["name"] for entry in args["entries"]]}
        ),
    }


def _files(caller: Caller, artifact: Artifact, arguments: Arguments) -> Object:
    return paginate(caller.file_objects(artifact.files, arguments.get("names")), arguments)


def _collection(caller: Caller, member: Artifact) -> Object:
    """Return the collection that `member` is a version of, as a GraphQL `ArtifactSequence`."""

    def find(alias: str) -> Artifact | None:
        return caller.store.find_artifact(member.entity, member.project, f"{member.name}:{alias}")

    return {
        **_named_object("ArtifactSequence", "name", member.name),
        "project": project_info(member.entity, member.project),
        "digestAlgorithm": member.fields.get("digestAlgorithm") or "MANIFEST_MD5",
        "latestArtifact": lambda _: optional_artifact_object(caller, find("latest")),
        "artifactMembership": lambda args: _membership(caller, find(args["aliasName"])),
    }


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
    """Return an artifact's aliases. Once it is committed, its version, such as "v0", is one."""
    version = [] if artifact.version is None else [f"v{artifact.version}"]
    collection = _collection(caller, artifact)
    return [
        {**_named_object("ArtifactAlias", "alias", alias), "artifactCollection": collection}
        for alias in [*artifact.aliases, *version]
    ]


def _named_object(typename: str, field: str, name: str) -> Object:
    """Return an object that has only a name, which also serves as its id."""
    return {"__typename": typename, "id": name, field: name}
