"""Following CPython's bytecode, to see what a frame will do with an exception."""

import dis
from functools import lru_cache
from types import CodeType, FrameType

_RAISES = ("RERAISE", "RAISE_VARARGS")
#: The context managers that are known to end an exception.
_SUPPRESSING = frozenset(("raises", "suppress", "assertRaises", "assertRaisesRegex"))
_OPENS_BLOCK = ("SETUP_FINALLY", "SETUP_WITH", "SETUP_ASYNC_WITH")
_CLOSES_BLOCK = ("POP_BLOCK", "POP_EXCEPT", "END_ASYNC_FOR")
_JUMPS = frozenset((*dis.hasjrel, *dis.hasjabs))


def may_swallow(frame: FrameType, *, in_handler: bool) -> bool:
    """Say whether the frame can come to the end of an `except` block without raising again.

    With `in_handler` the frame is handling the exception now. Otherwise the exception is about to
    reach it from the function that it is calling. A `with` block is taken to suppress nothing,
    unless the function uses one of `_SUPPRESSING`.
    """
    return _may_swallow(frame.f_code, frame.f_lasti, in_handler)


@lru_cache(maxsize=256)
def _may_swallow(code: CodeType, offset: int, in_handler: bool) -> bool:
    bytecode = dis.Bytecode(code)
    steps = list(bytecode)
    index_at = {step.offset: index for index, step in enumerate(steps)}
    handlers = getattr(bytecode, "exception_entries", None)
    blocks = _open_blocks(steps, index_at) if handlers is None else {}

    def on_raising(index: int) -> list[int]:
        if handlers is None:
            return [target for target in blocks.get(index, ()) if target is not None][-1:]
        at = steps[index].offset
        return [index_at[entry.target] for entry in handlers if entry.start <= at < entry.end]

    # `f_lasti` may point into the inline cache that follows an instruction.
    start = max(index for at, index in index_at.items() if at <= offset)
    pending, seen = [start] if in_handler else on_raising(start), set()
    while pending:
        if (index := pending.pop()) in seen or index + 1 > len(steps):
            continue
        seen.add(index)
        name = steps[index].opname
        if name == "POP_EXCEPT" and not _raises_next(steps, index):
            return True
        if name in _RAISES:
            pending += on_raising(index)
        elif name == "WITH_EXCEPT_START":
            if _SUPPRESSING.intersection(code.co_names):
                return True
            pending.append(next(i for i in range(index, len(steps)) if steps[i].opname in _RAISES))
        else:
            pending += _successors(steps[index], index, index_at)
    return False


def _open_blocks(
    steps: list[dis.Instruction], index_at: dict[int, int]
) -> dict[int, tuple[int | None, ...]]:
    """Return the stack of blocks at each step, for Python 3.10, which has no table of handlers.

    A block is the index of its handler, or None while that handler runs.
    """
    blocks: dict[int, tuple[int | None, ...]] = {}
    pending: list[tuple[int, tuple[int | None, ...]]] = [(0, ())]
    while pending:
        index, stack = pending.pop()
        if index in blocks or index >= len(steps):
            continue
        blocks[index], step = stack, steps[index]
        if step.opname in _OPENS_BLOCK:
            pending.append((index_at[step.argval], (*stack, None)))
            stack = *stack, index_at[step.argval]
        elif step.opname in _CLOSES_BLOCK:
            stack = stack[:-1]
        if step.opname not in _RAISES:
            pending += [(following, stack) for following in _successors(step, index, index_at)]
    return blocks


def _raises_next(steps: list[dis.Instruction], index: int) -> bool:
    """The compiler cleans up with POP_EXCEPT and RERAISE when a handler itself raises."""
    return any(step.opname == "RERAISE" for step in steps[index + 1 : index + 2])


def _successors(step: dis.Instruction, index: int, index_at: dict[int, int]) -> list[int]:
    name = step.opname
    if name.startswith("RETURN_") and name != "RETURN_GENERATOR":
        return []
    if step.opcode not in _JUMPS or name.startswith("SETUP_"):
        return [index + 1]
    unconditional = name.startswith("JUMP") and "_IF_" not in name
    return [index_at[step.argval]] if unconditional else [index_at[step.argval], index + 1]
