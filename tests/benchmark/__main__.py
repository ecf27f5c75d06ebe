"""Measure pytest-ddp: `python tests/benchmark [SECTION ...]`. Run it on an idle machine."""

import argparse
import tempfile
from pathlib import Path

import audits
import check_memory
import faults
import harnesses
import loops
import reruns
import scale
import timeline
import virtual
import wandb_service
import watch

SECTIONS = {
    "harnesses": harnesses.compare,
    "imports": harnesses.with_lightning,
    "scripts": harnesses.scripts,
    "watch": watch.rerun,
    "audit": audits.whole_audits,
    "later-launches": audits.later_launches,
    "ten-times": audits.ten_times,
    "explore": reruns.exploring,
    "preemption": reruns.preemption,
    "loops": loops.watching,
    "same-training": loops.same_training,
    "check-memory": check_memory.measure,
    "virtual": virtual.step_cost,
    "collectives": scale.collectives,
    "sizes": scale.world_sizes,
    "soak": scale.soak,
    "long-tests": scale.long_tests,
    "faults": faults.latency,
    "volume": faults.volume,
    "timeline": timeline.large_pages,
    "wandb": wandb_service.against_offline,
    "wandb-rows": wandb_service.volume,
}

parser = argparse.ArgumentParser(description=__doc__)
parser.add_argument("sections", nargs="*", metavar="SECTION", help=", ".join(SECTIONS))
parser.add_argument("--rounds", type=int, default=5, help="runs of each harness (default: 5)")
arguments = parser.parse_args()
for name in set(arguments.sections) - SECTIONS.keys():
    parser.error(f"unknown section {name!r}; choose from {', '.join(SECTIONS)}")
for name in arguments.sections or SECTIONS:
    print(f"\n## {name}\n", flush=True)
    with tempfile.TemporaryDirectory() as folder:
        SECTIONS[name](Path(folder), arguments.rounds)
