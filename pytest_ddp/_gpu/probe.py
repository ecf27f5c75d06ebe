"""A script that prints the GPUs that CUDA shows to its process, one to a line.

After a GPU's id come its compute capability and the driver's CUDA version, as in `90 13000`.

It runs in a process of its own, because once a process has called `cuInit`, its forks cannot use
CUDA. The driver applies CUDA_VISIBLE_DEVICES and CUDA_DEVICE_ORDER, so the answer is what a rank
will see. It is started with `-I -S`, and so can import the standard library only.
"""

import ctypes
import sys
import uuid

_CUDA_ERROR_NO_DEVICE = 100
_CAPABILITY_MAJOR, _CAPABILITY_MINOR = 75, 76


def main() -> None:
    """Print each GPU's id, and nothing if there is no driver or no device."""
    try:
        driver = ctypes.CDLL("libcuda.so.1")
    except OSError:
        return
    if (status := driver.cuInit(0)) == _CUDA_ERROR_NO_DEVICE:
        return
    _check(status)
    count, device = ctypes.c_int(), ctypes.c_int()
    name, identity = ctypes.create_string_buffer(256), ctypes.create_string_buffer(16)
    _check(driver.cuDeviceGetCount(ctypes.byref(count)))
    for index in range(count.value):
        _check(driver.cuDeviceGet(ctypes.byref(device), index))
        _check(driver.cuDeviceGetName(name, len(name), device))
        # `cuDeviceGetUuid` without `_v2` would give a MIG instance the id of its whole GPU.
        _check(driver.cuDeviceGetUuid_v2(identity, device))
        kind = "MIG" if b" MIG " in name.value else "GPU"
        major = _ask(driver, "cuDeviceGetAttribute", _CAPABILITY_MAJOR, device)
        minor = _ask(driver, "cuDeviceGetAttribute", _CAPABILITY_MINOR, device)
        version = _ask(driver, "cuDriverGetVersion")
        print(f"{kind}-{uuid.UUID(bytes=identity.raw)}", 10 * major + minor, version)


def _ask(driver: ctypes.CDLL, function: str, *arguments: object) -> int:
    """Return the number that a function of the driver gives, or 0 if it gives none."""
    answer = ctypes.c_int()
    if hasattr(driver, function):
        getattr(driver, function)(ctypes.byref(answer), *arguments)
    return answer.value


def _check(status: int) -> None:
    """Exit with a message unless a call of the driver succeeded."""
    if status:
        sys.exit(f"the CUDA driver gave error {status}")


if __name__ == "__main__":
    main()
