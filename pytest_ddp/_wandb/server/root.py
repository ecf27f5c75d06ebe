"""The top-level GraphQL fields, from which every query and mutation starts.

W&B's API also calls a project a "model", and a run a "bucket".
"""

from collections.abc import Callable
from functools import partial

from pytest_ddp._wandb.server import artifact_api, run_api
from pytest_ddp._wandb.server.executor import Arguments, Object, connection, paginate
from pytest_ddp._wandb.server.objects import Caller, project_info
from pytest_ddp._wandb.server.runs import StoredRun
from pytest_ddp._wandb.server.search import search
from pytest_ddp._wandb.server.store import DEFAULT_PROJECT, ENTITY

Mutation = Callable[[Caller, Arguments], Object]

_MUTATIONS: dict[str, Mutation] = {
    "upsertBucket": run_api.upsert_bucket,
    "rewindRun": run_api.rewind,
    "createRunFiles": run_api.create_files,
    "markRunFilesUploaded": run_api.mark_files_uploaded,
    "notifyScriptableRunAlert": run_api.alert,
    "createArtifact": artifact_api.create,
    "createArtifactManifest": artifact_api.create_manifest,
    "updateArtifactManifest": artifact_api.update_manifest,
    "createArtifactFiles": artifact_api.create_files,
    "commitArtifact": artifact_api.commit,
    "updateArtifact": artifact_api.update,
    "addAliases": artifact_api.add_aliases,
    "deleteAliases": artifact_api.delete_aliases,
    "useArtifact": artifact_api.use,
}
#: The user who is logged in, whatever the API key.
_VIEWER = {
    "id": ENTITY,
    "name": ENTITY,
    "username": ENTITY,
    "entity": ENTITY,
    "email": "test@example.com",
    "flags": "{}",
    "admin": False,
    "deletedAt": None,
    "teams": connection([]),
    "apiKeys": connection([]),
}
_SERVER_INFO = {
    # Without this feature, `len(artifact.files())` raises, and so does `list(artifact.files())`.
    "features": [{"name": "TOTAL_COUNT_IN_FILE_CONNECTION", "isEnabled": True}],
    "cliVersionInfo": {"max_cli_version": "999.0.0"},
    "latestLocalVersionInfo": {
        "outOfDate": False,
        "latestVersionString": "0.0.0",
        "versionOnThisInstanceString": "0.0.0",
    },
}
#: The fields of each type that older clients look for with `__type` before they use them.
_INTROSPECTED_FIELDS = {
    "Query": ["serverInfo", "viewer"],
    "Mutation": list(_MUTATIONS),
    "ServerInfo": list(_SERVER_INFO),
    "Artifact": ["aliases", "tags", "ttlDurationSeconds", "ttlIsInherited", "historyStep"],
}
#: The same for input types. A client leaves out an input that is not listed, often without a word.
_INTROSPECTED_INPUTS = {
    "CreateArtifactInput": ["tags", "ttlDurationSeconds", "historyStep"],
    "AddAliasesInput": ["artifactID", "aliases"],
}


def mutations(caller: Caller) -> Object:
    """Return the root object of mutations. Each resolver is given its `input` argument."""

    def apply(mutation: Mutation, arguments: Arguments) -> Object:
        return mutation(caller, arguments["input"])

    return {name: partial(apply, mutation) for name, mutation in _MUTATIONS.items()}


def queries(caller: Caller) -> Object:
    """Return the root object of queries."""
    artifacts = caller.store.artifacts
    return {
        "viewer": _VIEWER,
        "serverInfo": _SERVER_INFO,
        # Always null, because some organizations make the client contact a cloud metadata address.
        "organization": lambda args: args.accept("name"),
        "entity": lambda args: {
            "name": args["name"],
            "organization": None,
            "xxhashDigestsEnabled": False,
        },
        "project": partial(_project, caller),
        "model": partial(_project, caller),
        "artifact": lambda args: artifact_api.artifact_object(caller, artifacts.get(args["id"])),
        "clientIDMapping": lambda args: artifact_api.client_id_mapping(caller, args["clientID"]),
        "__type": lambda args: _introspect(args["name"]),
    }


def _introspect(type_name: str) -> Object:
    return {
        "name": type_name,
        "fields": [{"name": name, "args": []} for name in _INTROSPECTED_FIELDS.get(type_name, [])],
        "inputFields": [{"name": name} for name in _INTROSPECTED_INPUTS.get(type_name, [])],
    }


def _project(caller: Caller, arguments: Arguments) -> Object | None:
    """Return a GraphQL `Project`, or None if nothing has been logged to it."""
    entity, name = arguments.get("entityName") or ENTITY, arguments.get("name") or DEFAULT_PROJECT
    if not caller.store.has_project(entity, name):
        return None

    def run(args: Arguments) -> Object | None:
        args.accept("missingOk")
        found = caller.store.find_run(entity, name, args["name"])
        return run_api.run_object(caller, found) if found else None

    def matching(args: Arguments) -> list[StoredRun]:
        own = [r for r in caller.store.runs.values() if (r.entity, r.project) == (entity, name)]
        return search(own, args.get("filters"), args.get("order"))

    return {
        **project_info(entity, name),
        "readOnly": False,
        "acceptsSummaryDelta": False,
        "run": run,
        "bucket": run,
        "runCount": lambda args: len(matching(args)),
        "runs": lambda args: paginate(
            [run_api.run_object(caller, r) for r in matching(args)], args
        ),
        **artifact_api.project_fields(caller, entity, name),
    }
