"""The GraphQL fields that write and read artifacts."""

from typing import Any

from pytest_ddp._wandb.server.caller import Caller, project_info
from pytest_ddp._wandb.server.errors import checked_name
from pytest_ddp._wandb.server.executor import Object, connection
from pytest_ddp._wandb.server.store import DEFAULT_PROJECT, ENTITY, MANIFEST, Artifact

Arguments = dict[str, Any]


def create(caller: Caller, given: Arguments) -> Object:
    store = caller.store
    entity, project = given.get("entityName") or ENTITY, given.get("projectName") or DEFAULT_PROJECT
    name = given.get("artifactCollectionName") or given["artifactCollectionNames"][0]
    artifact = store.add_artifact(entity, project, name, given)
    if run := store.find_run(entity, project, given.get("runName") or ""):
        run.logged += [artifact.key] * (artifact.key not in run.logged)
    return {"artifact": artifact_object(caller, artifact)}


def create_manifest(caller: Caller, given: Arguments) -> Object:
    key = caller.store.artifact(given.get("artifactID") or given["artifactManifestID"]).key
    url = caller.upload_url(f"{key}-manifest", MANIFEST)
    file = {
        "id": key,
        "name": MANIFEST,
        "displayName": MANIFEST,
        "uploadUrl": url,
        "uploadHeaders": [],
    }
    return {"artifactManifest": {"id": key, "file": file}}


def create_files(caller: Caller, given: Arguments) -> Object:
    nodes: list[Object] = []
    for spec in given["artifactFiles"]:
        artifact, name = caller.store.artifact(spec["artifactID"]), checked_name(spec["name"])
        artifact.files.setdefault(name, None)
        nodes.append(
            {
                **dict.fromkeys(("id", "name", "displayName", "storagePath"), name),
                "uploadUrl": caller.upload_url(artifact.key, name),
                "uploadHeaders": [],
                "uploadMultipartUrls": None,
                "artifact": {"id": artifact.key},
            }
        )
    return {"files": connection(nodes, {})}


def commit(caller: Caller, given: Arguments) -> Object:
    artifact = caller.store.artifact(given["artifactID"])
    caller.store.commit(artifact)
    return {"artifact": artifact_object(caller, artifact)}


def update(caller: Caller, given: Arguments) -> Object:
    artifact = caller.store.artifact(given["artifactID"])
    artifact.fields.update({k: given[k] for k in ("metadata", "description") if given.get(k)})
    if given.get("aliases"):
        caller.store.give_aliases(artifact, [entry["alias"] for entry in given["aliases"]])
    return {"artifact": artifact_object(caller, artifact)}


def use(caller: Caller, given: Arguments) -> Object:
    artifact = caller.store.artifact(given["artifactID"])
    run = caller.store.run(given.get("entityName"), given.get("projectName"), given["runName"])
    run.used += [artifact.key] * (artifact.key not in run.used)
    return {"artifact": artifact_object(caller, artifact)}


def client_id_mapping(caller: Caller, client_id: str) -> Object | None:
    for artifact in reversed(caller.store.artifacts.values()):
        if client_id in (artifact.fields.get("clientID"), artifact.fields.get("sequenceClientID")):
            return {"serverID": artifact.key}
    return None


def project_fields(caller: Caller, entity: str, project: str) -> Object:
    def find(label: str) -> Artifact | None:
        return caller.store.find_artifact(entity, project, label)

    def collection(arguments: Arguments) -> Object | None:
        versions = caller.store.versions(entity, project, arguments["name"])
        return _collection(caller, versions[0]) if versions else None

    return {
        "artifact": lambda a: (found := find(a["name"])) and artifact_object(caller, found),
        "artifactCollectionMembership": lambda a: _membership(caller, find(a["name"])),
        "artifactCollection": collection,
        "artifactType": lambda a: {"name": a["name"], "artifactCollection": collection},
    }


def artifact_object(caller: Caller, artifact: Artifact) -> Object:
    fields, blobs = artifact.fields, caller.store.blobs
    manifests = caller.files(artifact.manifest, None)
    return {
        "__typename": "Artifact",
        "id": artifact.key,
        "state": "PENDING" if artifact.version is None else "COMMITTED",
        "versionIndex": artifact.version,
        **{name: fields.get(name) for name in ("description", "metadata", "historyStep")},
        **dict.fromkeys(("digest", "commitHash"), fields["digest"]),
        **dict.fromkeys(("createdAt", "updatedAt"), artifact.created_at),
        "digestAlgorithm": fields.get("digestAlgorithm") or "MANIFEST_MD5",
        "ttlDurationSeconds": fields.get("ttlDurationSeconds") or -1,
        "ttlIsInherited": False,
        "tags": [_named("Tag", "name", tag["tagName"]) for tag in fields.get("tags") or []],
        "size": sum(len(blobs[digest]) for digest in artifact.files.values() if digest),
        "fileCount": len(artifact.files),
        "artifactType": {"name": fields["artifactTypeName"]},
        "artifactSequence": lambda _: _collection(caller, artifact),
        "aliases": lambda _: _aliases(caller, artifact),
        "currentManifest": {"id": artifact.key, "file": manifests[0]} if manifests else None,
        "files": lambda a: _files(caller, artifact, a),
        "filesByManifestEntries": lambda a: _files(
            caller, artifact, {"names": [entry["name"] for entry in a["entries"]]}
        ),
    }


def _files(caller: Caller, artifact: Artifact, arguments: Arguments) -> Object:
    return connection(caller.files(artifact.files, arguments.get("names")), arguments)


def _collection(caller: Caller, member: Artifact) -> Object:
    def find(alias: str) -> Artifact | None:
        return caller.store.find_artifact(member.entity, member.project, f"{member.name}:{alias}")

    return {
        **_named("ArtifactSequence", "name", member.name),
        "project": project_info(member.entity, member.project),
        "digestAlgorithm": member.fields.get("digestAlgorithm") or "MANIFEST_MD5",
        "latestArtifact": lambda _: (last := find("latest")) and artifact_object(caller, last),
        "artifactMembership": lambda a: _membership(caller, find(a["aliasName"])),
    }


def _membership(caller: Caller, artifact: Artifact | None) -> Object | None:
    if artifact is None:
        return None
    whole = artifact_object(caller, artifact)
    return {
        **{name: whole[name] for name in ("id", "versionIndex", "createdAt", "aliases", "files")},
        "__typename": "ArtifactCollectionMembership",
        "aliasesConnection": lambda a: connection(_aliases(caller, artifact), a),
        "artifactCollection": whole["artifactSequence"],
        "artifact": whole,
    }


def _aliases(caller: Caller, artifact: Artifact) -> list[Object]:
    version = [] if artifact.version is None else [f"v{artifact.version}"]
    collection = _collection(caller, artifact)
    return [
        {**_named("ArtifactAlias", "alias", alias), "artifactCollection": collection}
        for alias in [*artifact.aliases, *version]
    ]


def _named(typename: str, field: str, name: str) -> Object:
    return {"__typename": typename, "id": name, field: name}
