"""These resolvers answer the GraphQL mutations of artifacts.

To log an artifact, the client creates it, asks for upload URLs for its files and its manifest,
uploads them, and then commits it. Each mutation here is given its `input` argument as `inputs`.
"""

import json
import re
from typing import Any

from pytest_ddp._wandb.server.arguments import Arguments
from pytest_ddp._wandb.server.artifact_fields import DIGEST_ALGORITHM, artifact_object
from pytest_ddp._wandb.server.artifacts import MANIFEST, MANIFEST_TYPES, Artifact, Manifest
from pytest_ddp._wandb.server.caller import Caller
from pytest_ddp._wandb.server.errors import RequestRefused, UnsupportedQuery
from pytest_ddp._wandb.server.executor import Object, connection
from pytest_ddp._wandb.server.file_fields import upload_target
from pytest_ddp._wandb.server.store import DEFAULT_PROJECT, ENTITY, Store

_EDITABLE_FIELDS = ("description", "metadata", "ttlDurationSeconds")


def create(caller: Caller, inputs: Arguments) -> Object:
    """Add an artifact, or reuse one, and list it among the run's outputs."""
    store = caller.store
    artifact = _find_or_add(store, inputs)
    if inputs.get("digestAlgorithm") not in (None, DIGEST_ALGORITHM):
        inputs.decline("digestAlgorithm")
    _set_initial_fields(artifact, inputs)
    artifact.client_ids.update(inputs.given("clientID", "sequenceClientID").values())
    artifact.add_tags(_tag_names(inputs.get("tags")))
    store.give_aliases(artifact, _alias_names(artifact, inputs.get("aliases")))
    run = store.find_run(artifact.entity, artifact.project, inputs.get("runName") or "")
    if run is not None and artifact.key not in run.logged_artifacts:
        run.logged_artifacts.append(artifact.key)
    return {"artifact": artifact_object(caller, artifact)}


def _find_or_add(store: Store, inputs: Arguments) -> Artifact:
    """Return the distributed artifact in progress, a version with equal contents, or a new one."""
    path = (
        inputs.get("entityName") or ENTITY,
        inputs.get("projectName") or DEFAULT_PROJECT,
        inputs.get("artifactCollectionName") or inputs["artifactCollectionNames"][0],
    )
    type_name, digest = inputs["artifactTypeName"], inputs["digest"]
    versions = store.versions(*path)
    if versions and versions[0].type != type_name:
        raise RequestRefused(400, f"{path[2]} has the type {versions[0].type}, not {type_name}")
    reusable = versions if inputs.get("enableDigestDeduplication") is not False else []
    if distributed_id := inputs.get("distributedID"):
        found = store.find_distributed(*path, distributed_id)
    else:
        found = next((version for version in reusable if version.digest == digest), None)
    if found is None:
        found = store.add_artifact(*path, type_name, digest)
        found.distributed_id = distributed_id
    return found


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
    manifest = store.add_manifest(store.get_artifact(inputs["artifactID"]), type_name, base)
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
    own = {
        "entityName": artifact.entity,
        "projectName": artifact.project,
        "artifactCollectionName": artifact.name,
    }
    names = []
    for alias in aliases or []:
        if not alias.given(*own).items() <= own.items():
            raise UnsupportedQuery(f"{artifact.name} cannot have an alias in another collection")
        if not re.fullmatch(r"v\d+", alias["alias"]):
            names.append(alias["alias"])
        elif alias["alias"] != f"v{artifact.version}":
            alias.decline("alias")  # It would hide the version of that number.
    return names
