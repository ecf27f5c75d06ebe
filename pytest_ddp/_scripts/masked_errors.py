"""Finding the exception that an exit with 0 has hidden, as `finally: sys.exit(0)` does.

An `except` block that exits has dealt with its exception. The source tells the two apart.
`handling.escapes` cannot: it follows the code after a call, and so takes
`except OSError: raise SystemExit(0)` for a block that lets its exception out.
"""

import ast
import linecache
import traceback
from collections.abc import Iterable
from types import FrameType


def is_clean_exit(error: BaseException) -> bool:
    """Say whether this is a `SystemExit` with the code 0."""
    return isinstance(error, SystemExit) and (
        error.code is None or (isinstance(error.code, int) and error.code == 0)
    )


def masked_error(
    error: BaseException | None, stack: Iterable[tuple[FrameType, int]] = ()
) -> BaseException | None:
    """Return the failure that was on its way out when the script exited with 0, if there was one.

    `error` is the `SystemExit`. For `os._exit` it is the exception that is being handled, and
    `stack` has the caller's frames with their lines.
    """
    lines, seen = dict(stack), set()
    while error is not None and id(error) not in seen:
        seen.add(id(error))
        # A traceback begins at the outermost frame that the exception has reached.
        reached = error.__traceback__
        if is_clean_exit(error):
            lines.update(traceback.walk_tb(reached))
        elif isinstance(error, Exception | SystemExit) and reached and reached.tb_frame in lines:
            frame = reached.tb_frame
            if _is_cleaning_up(frame, reached.tb_lineno, lines[frame]):
                return error
        error = error.__context__
    return None


def _is_cleaning_up(frame: FrameType, raised_at: int, now_at: int) -> bool:
    """Say whether `now_at` is the `finally` block, or the `with`, around the line `raised_at`."""
    try:
        tree = ast.parse("".join(linecache.getlines(frame.f_code.co_filename, frame.f_globals)))
    except (SyntaxError, ValueError):  # The file has changed, or is not Python.
        return False
    for node in ast.walk(tree):
        if isinstance(node, ast.With | ast.AsyncWith):
            managers = [one.context_expr for one in node.items]
            if _spans([node], raised_at) and (now_at == node.lineno or _spans(managers, now_at)):
                return True
        elif isinstance(node, ast.stmt) and (final := getattr(node, "finalbody", None)):
            is_guarded = node.lineno <= raised_at < final[0].lineno
            if is_guarded and _spans(final, now_at):
                return True
    return False


def _spans(nodes: Iterable[ast.stmt | ast.expr], line: int) -> bool:
    return any(node.lineno <= line <= (node.end_lineno or node.lineno) for node in nodes)
