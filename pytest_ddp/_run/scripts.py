"""Running a training script the way torchrun does, and judging it as a test's ranks are judged.

`run` needs neither pytest nor a test:

    settings = Settings(world_size=2, check_sync=True)
    processes, result = run(Script(["train.py"], {}, os.getcwd()), RunSpec(settings))
    print(result.verdict.status, result.trace)
"""

import tempfile
from collections.abc import Sequence
from contextlib import ExitStack, closing
from dataclasses import dataclass, replace
from pathlib import Path
from string import Template

from pytest_ddp._common.environment import (
    ERROR_FILE,
    agent_variables,
    hash_seed,
    is_of_torchrun,
    loopback_variables,
    rank_environ,
    without_launcher,
)
from pytest_ddp._common.unpatched import os
from pytest_ddp._process.assignments import RankAssignment, local_assignments
from pytest_ddp._process.client import RankProcess
from pytest_ddp._process.rendezvous import hosted_store
from pytest_ddp._process.script_sources import ScriptSources
from pytest_ddp._protocol.processes import ImportsSeen
from pytest_ddp._protocol.requests import RunScript
from pytest_ddp._run.judge import judged
from pytest_ddp._run.script_spec import RunSpec, Script, ScriptResult
from pytest_ddp._run.script_supervisor import ScriptSupervisor, kill
from pytest_ddp._run.supervisor import Deadline, RequestResult
from pytest_ddp._sandbox import wandb_account


@dataclass(frozen=True)
class Attempt:
    """One start of a script on all ranks, which no rule has judged yet."""

    processes: list[ScriptResult]
    result: RequestResult
    deadline: Deadline
    #: One of the `alarms` has ended the wait.
    is_cut_short: bool


def run(script: Script, spec: RunSpec) -> tuple[list[ScriptResult], RequestResult]:
    """Run the script once for each rank. Return how each process ended, and what that comes to.

    The verdict includes what the rules find. There is a trace if the settings have a check, a rule
    or `is_recorded`.
    """
    __tracebackhide__ = True
    only = attempt(script, spec)
    if spec.sources:
        spec.sources.learn(script.argv, script.cwd, only.result.said(ImportsSeen))
    return only.processes, judged(only.result, spec.settings)


def attempt(script: Script, spec: RunSpec, deadline: Deadline | None = None) -> Attempt:
    """Start the ranks, and wait until they are gone. By default the time counts from the start."""
    __tracebackhide__ = True
    with ExitStack() as stack:
        processes = start(script, spec, stack)
        request = request_for(script, spec, processes[0], stack)
        request = replace(request, records_imports=spec.may_fork)
        requests = [_for_rank(request, own) for own in _assignments(spec)]
        supervisor = ScriptSupervisor(processes, spec, request.strays_file)
        supervisor.send(requests, 0, spec.steering)
        deadline = deadline or Deadline.after(spec.seconds)
        result = supervisor.wait_through_alarms(deadline)
    return Attempt(supervisor.results, result, deadline, supervisor.had_alarm)


def with_earlier(result: RequestResult, earlier: Sequence[RequestResult]) -> RequestResult:
    """Add the notices, the warnings and the fired faults of a script's earlier sets of ranks."""
    first, *others = result.outcomes
    outcomes = [*(outcome for own in earlier for outcome in own.outcomes), first]
    notices = [notice for outcome in outcomes for notice in outcome.notices]
    warnings = [warning for outcome in outcomes for warning in outcome.warnings]
    fired = result.fired_faults.union(*(own.fired_faults for own in earlier))
    first = replace(first, notices=notices, warnings=warnings)
    return replace(result, outcomes=[first, *others], fired_faults=fired)


def has_torchrun(spec: RunSpec) -> bool:
    """Say whether torchrun is the launcher that is imitated, as it is unless `env=` says not."""
    return is_of_torchrun(_assignments(spec)[0].variables)


def _assignments(spec: RunSpec) -> list[RankAssignment]:
    return local_assignments(spec.settings.layout, spec.gpus)


def _for_rank(request: RunScript, own: RankAssignment) -> RunScript:
    """torchrun puts the local rank in place of "${local_rank}" in a script's arguments."""
    script, *arguments = request.argv
    if is_of_torchrun(own.variables):
        local_rank = own.variables["LOCAL_RANK"]
        arguments = [Template(text).safe_substitute(local_rank=local_rank) for text in arguments]
    return replace(request, rank=own.rank, argv=[script, *arguments])


def request_for(script: Script, spec: RunSpec, first: RankProcess, stack: ExitStack) -> RunScript:
    """Return rank 0's request. `stack` removes the files that it names."""
    settings, store = spec.settings, Path(first.server.scratch, f"store-{os.urandom(4).hex()}")
    request = RunScript(
        spec.name,
        script.argv,
        settings.world_size,
        settings.check_collectives,
        spec.coverage,
        spec.debugger,
        settings.sandbox,
        str(store),
        rank=0,
        typed_path=script.typed_path,
    )
    for path in (store, Path(request.strays_file)):
        stack.callback(path.unlink, missing_ok=True)
    return settings.instruct(request, spec.plan)


def start(script: Script, spec: RunSpec, stack: ExitStack) -> list[RankProcess]:
    """Start each rank's process with torchrun's variables, or else one. `stack` ends them."""
    settings, inherited = spec.settings, spec.environ
    if inherited is None:
        folder = stack.enter_context(tempfile.TemporaryDirectory(prefix="pytest-ddp-"))
        offline = wandb_account.offline(os.environ, folder)
        inherited = os.environ if settings.reaches_wandb else offline
    sources = spec.sources or stack.enter_context(closing(ScriptSources()))
    port = 0 if script.own_ranks else stack.enter_context(hosted_store())
    rendezvous = loopback_variables(port, store_is_hosted=True)
    # While exploring, only the one run that is meant to has different hash seeds.
    seeds = settings.hash_seeds or ("same" if spec.steering else "")
    assignments, environs = _assignments(spec), []
    is_elastic = is_of_torchrun(assignments[0].variables) and not script.own_ranks
    for rank, own in enumerate(assignments[:1] if script.own_ranks else assignments):
        variables = {**own.variables, **rendezvous, **hash_seed(seeds, rank)}
        if is_elastic:
            variables |= agent_variables(inherited, script.restart_count, script.max_restarts)
        if script.own_ranks:  # The ranks inherit them, so none may be about one rank.
            variables = without_launcher(variables)
            variables.pop("NCCL_HOSTID", None)
            variables |= {"PYTHONHASHSEED": "random"} if seeds == "own" else {}
        environs.append(rank_environ(inherited, {**variables, **script.environ}, rank))
    starts = sources.start(
        script.argv, environs, script.cwd, may_fork=spec.may_fork, cuda=bool(spec.gpus)
    )
    if is_elastic:  # Like the store, these files are where a sandbox lets the ranks write.
        errors = stack.enter_context(
            tempfile.TemporaryDirectory(dir=starts[0][0].scratch, ignore_cleanup_errors=True)
        )
        for rank, environ in enumerate(environs):
            os.mkdir(folder := f"{errors}/{rank}")
            environ[ERROR_FILE] = script.environ.get(ERROR_FILE, f"{folder}/error.json")
    processes = []
    for rank, (server, command) in enumerate(starts):
        process = RankProcess(rank, server, command, environs[rank], script.cwd)
        processes.append(stack.enter_context(closing(process)))
        stack.callback(kill, [process])
    return processes
