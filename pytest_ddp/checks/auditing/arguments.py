"""Guessing which argument is the batch size for each GPU, and which one resumes a job.

Each function yields its guesses with the likeliest first, for the caller to try on the job.
"""

import glob
import re
from collections.abc import Collection, Iterator, Sequence
from pathlib import PurePath
from typing import NamedTuple

from pytest_ddp.checks.auditing.source import Option

_NUMBER = re.compile(r"(.*=)?(\d+)")
_SHARE = re.compile(r"/ *world_size\}")
_BATCH = re.compile(r"batch|(^|[^a-z])(m?bsz?|b)($|[^a-z])", re.IGNORECASE)
_NOT_FOR_TRAINING = re.compile(r"eval|val(id|[^a-z]|$)|test|global|total|batches", re.IGNORECASE)
_ACCUMULATION = re.compile(r"accum|grad.?acc", re.IGNORECASE)
_RESUMES = re.compile(r"resum|restore|restart|continue", re.IGNORECASE)
_LOADS = re.compile(r"^-+(load|from)?[-_]?(ckpt|checkpoint|snapshot|load)([-_](path|from|file))?$")
#: What Trainer's own parser declares, which is in none of the job's files.
TRAINERS_OPTIONS = (Option("--per_device_train_batch_size"), Option("--resume_from_checkpoint"))


class BatchGuess(NamedTuple):
    """A command line in which one number may be the share of one rank."""

    #: As the report names it. Empty for the command as it is.
    name: str = ""
    value: int = 0
    #: Where it is in the command, or None if it is an option's default; and what comes before it.
    position: int | None = None
    prefix: str = ""

    def command(self, argv: Sequence[str], total: int) -> list[str]:
        """Return the command in which that number is a rank's share of `total`."""
        share = f"{{{total}/world_size}}"
        if not self.name:
            return list(argv)
        if self.position is None:
            return [*argv, self.name, share]
        return [*argv[: self.position], self.prefix + share, *argv[self.position + 1 :]]


def batch_guesses(
    argv: Sequence[str], options: Sequence[Option], rows: int, passes: int
) -> list[BatchGuess]:
    """A rank was seen to train on batches of so many `rows`, and on so many `passes` in a step."""
    if any(map(_SHARE.search, argv)):
        return [BatchGuess()]
    found = list(_numbers_in(argv))
    given = {guess.name for guess in found}
    for option in (own for own in options if given.isdisjoint([own.flag, *own.aliases])):
        if type(option.default) is int:
            found.append(BatchGuess(option.flag, option.default))
        elif option.takes_value and option.default is None and _is_batch(option.flag):
            found.append(BatchGuess(option.flag, rows))
    named = [guess for guess in found if _is_batch(guess.name) and guess.value]
    ranked = [
        *(guess for guess in named if guess.value == rows),
        BatchGuess(),
        *named,
        *(guess for guess in found if _ACCUMULATION.search(guess.name) and guess.value == passes),
        *(guess for guess in found if guess.value == rows and guess.position is not None),
    ]
    return list(dict.fromkeys(ranked))


def _is_batch(name: str) -> bool:
    return bool(_BATCH.search(name)) and not (
        _NOT_FOR_TRAINING.search(name) or _ACCUMULATION.search(name)
    )


def _numbers_in(argv: Sequence[str]) -> Iterator[BatchGuess]:
    for position, word in enumerate(argv):
        if position and (match := _NUMBER.fullmatch(word)):
            prefix, before = match[1] or "", argv[position - 1]
            is_value = before.startswith("-") and "=" not in before
            name = prefix.rstrip("=") or (before if is_value else f"the argument {word}")
            yield BatchGuess(name, int(match[2]), position, prefix)


class ResumeGuess(NamedTuple):
    """The `resume` and the `checkpoint` of a `Job`."""

    arguments: list[str]
    pattern: str

    @property
    def says_resume(self) -> bool:
        """Whether its name leaves no doubt that it is not for fine-tuning or for an evaluation."""
        return bool(_RESUMES.search(self.arguments[0]))


def resume_guesses(
    argv: Sequence[str], options: Sequence[Option], patterns: Sequence[str]
) -> Iterator[ResumeGuess]:
    """`patterns` match the checkpoints that the job was seen to save, the likeliest first."""
    given = {word.partition("=")[0] for word in argv}
    wanted = (o for o in options if _RESUMES.search(o.flag) or _LOADS.search(o.flag))
    free = [o for o in wanted if given.isdisjoint([o.flag, *o.aliases]) and "no" not in o.flag[:4]]
    for option in sorted(free, key=lambda o: (not _RESUMES.search(o.flag), len(o.flag))):
        if not option.takes_value:
            yield ResumeGuess([option.flag], patterns[0])
        elif type(option.default) not in (int, float):
            for word in re.findall(r"\b(latest|auto)['\"]", option.text)[:1]:
                yield ResumeGuess([option.flag, word], patterns[0])
            yield from (ResumeGuess([option.flag, "{checkpoint}"], own) for own in patterns)


def checkpoint_patterns(paths: Collection[str]) -> list[str]:
    """Return a pattern for each series of these files, and for the folders that hold them."""
    files = sorted(dict.fromkeys(map(_pattern_of, paths)), key=_unlikeliness)
    folders = [str(PurePath(pattern).parent) for pattern in files]
    # A numbered folder with several files in it is one checkpoint.
    of_a_save = [f for f in folders if "*" in PurePath(f).name and folders.count(f) > 1]
    first = [] if files and not _unlikeliness(files[0]) else of_a_save
    return list(dict.fromkeys([*first, *files[:2], *(f for f in folders[:1] if f != ".")]))


def _pattern_of(path: str) -> str:
    """A number must end in a digit, so that no temporary name such as step-4.tmp matches."""
    return re.sub(r"\d+", "*[0-9]", glob.escape(path))


def _unlikeliness(pattern: str) -> int:
    name = PurePath(pattern).name.lower()
    if re.search("best|final", name):
        return 3
    return 0 if re.search("last|latest", name) else 1 if "*" in name else 2
