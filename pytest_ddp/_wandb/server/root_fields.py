"""This module lists the top-level GraphQL fields, from which every query and mutation starts.

W&B's API also calls a project a "model", and a run a "bucket".
"""

from collections.abc import Callable
from functools import partial

from pytest_ddp._wandb.server import artifact_fields, run_fields
from pytest_ddp._wandb.server.caller import Caller, project_info
from pytest_ddp._wandb.server.executor import Arguments, Object, paginate
from pytest_ddp._wandb.server.runs import Run
from pytest_ddp._wandb.server.search import search
from pytest_ddp._wandb.server.store import DEFAULT_PROJECT, ENTITY

Mutation = Callable[[Caller, Arguments], Object]

_MUTATIONS: dict[str, Mutation] = {
    "upsertBucket": run_fields.upsert_bucket,
    "createRunFiles": run_fields.create_run_files,
    "markRunFilesUploaded": lambda caller, inputs: {"success": True},
    "notifyScriptableRunAlert": run_fields.alert,
    "createArtifact": artifact_fields.create,
    "createArtifactManifest": artifact_fields.create_manifest,
    "updateArtifactManifest": artifact_fields.create_manifest,
    "createArtifactFiles": artifact_fields.create_files,
    "commitArtifact": artifact_fields.commit,
    "updateArtifact": artifact_fields.update,
    "useArtifact": artifact_fields.use,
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
    "teams": paginate([], {}),
    "apiKeys": paginate([], {}),
}
_SERVER_INFO = {
    "features": [],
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
}


def mutations(caller: Caller) -> Object:
    """Return the root object of mutations. Each resolver is given its `input` argument."""

    def apply(mutation: Mutation, arguments: Arguments) -> Object:
        return mutation(caller, arguments["input"])

    return {name: partial(apply, mutation) for name, mutation in _MUTATIONS.items()}


def queries(caller: Caller) -> Object:
    """Return the root object of queries."""

    def artifact(arguments: Arguments) -> Object | None:
        found = caller.store.artifacts.get(arguments["id"])
        return artifact_fields.optional_artifact_object(caller, found)

    return {
        "viewer": _VIEWER,
        "serverInfo": _SERVER_INFO,
        # Always null, because some organizations make the client contact a cloud metadata address.
        "organization": None,
        "entity": lambda args: {
            "name": args["name"],
            "organization": None,
            "xxhashDigestsEnabled": False,
        },
        "project": partial(_project, caller),
        "model": partial(_project, caller),
        "artifact": artifact,
        "clientIDMapping": lambda args: artifact_fields.client_id_mapping(caller, args["clientID"]),
        "__type": lambda args: {
            "name": args["name"],
            "fields": [{"name": name} for name in _INTROSPECTED_FIELDS.get(args["name"], [])],
            "inputFields": [],
        },
    }


def _project(caller: Caller, arguments: Arguments) -> Object:
    """Return a GraphQL `Project`. Every name is taken to exist, so none needs creating."""
    entity, name = arguments.get("entityName") or ENTITY, arguments.get("name") or DEFAULT_PROJECT

    def run(args: Arguments) -> Object | None:
        found = caller.store.find_run(entity, name, args["name"])
        return run_fields.run_object(caller, found) if found else None

    def matching(args: Arguments) -> list[Run]:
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
            [run_fields.run_object(caller, r) for r in matching(args)], args
        ),
        **artifact_fields.project_fields(caller, entity, name),
    }
