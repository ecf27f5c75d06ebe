"""A script that prints the GPUs which CUDA shows this process, one to a line.

It runs in a process of its own, since no fork of a process that has asked can use CUDA. The
driver applies CUDA_VISIBLE_DEVICES and CUDA_DEVICE_ORDER, so the answer is what a rank will see.
"""

import ctypes
import sys
import uuid

_NO_DEVICE = 100


def main() -> None:
    try:
        driver = ctypes.CDLL("libcuda.so.1")
    except OSError:
        return
    if (status := driver.cuInit(0)) == _NO_DEVICE:
        return
    _check(status)
    count, device = ctypes.c_int(), ctypes.c_int()
    name, identity = ctypes.create_string_buffer(256), ctypes.create_string_buffer(16)
    _check(driver.cuDeviceGetCount(ctypes.byref(count)))
    for index in range(count.value):
        _check(driver.cuDeviceGet(ctypes.byref(device), index))
        _check(driver.cuDeviceGetName(name, len(name), device))
        # Unlike the first version, it gives a MIG instance's own id and not its GPU's.
        _check(driver.cuDeviceGetUuid_v2(identity, device))
        print("MIG" if b" MIG " in name.value else "GPU", uuid.UUID(bytes=identity.raw), sep="-")


def _check(status: int) -> None:
    if status:
        sys.exit(f"the CUDA driver gave error {status}")


if __name__ == "__main__":
    main()
