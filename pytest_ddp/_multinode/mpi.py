"""Ending an agent's use of MPI, for a suite that has imported mpi4py."""

import faulthandler
import sys

#: How long process 0 may take over its exit handlers, after which it finalizes too.
_FINALIZE_TIMEOUT = 600.0


def finalize_mpi() -> None:
    """Call `MPI_Finalize` if it is due. It returns once all processes have called it.

    mpi4py would do so as the interpreter exits, but an agent leaves by `os._exit`, and the launcher
    fails a run in which a process has not finalized.
    """
    mpi = sys.modules.get("mpi4py.MPI")
    if mpi is None or not mpi.Is_initialized() or mpi.Is_finalized():
        return
    # The call may hold the GIL, which faulthandler's watchdog does not need to end the process.
    faulthandler.dump_traceback_later(_FINALIZE_TIMEOUT, exit=True, file=2)
    try:
        mpi.Finalize()
    finally:
        faulthandler.cancel_dump_traceback_later()
