"""A CPU module whose kernels run in server.cpp. Whole storages go there and back, so that views still overlap."""

import ctypes
import functools
import os
import shlex
import struct
import subprocess
import threading

import torch

from geomops._runtime import native

COMMAND = shlex.split(os.environ.get("GEOMOPS_EMULATED", ""))
NONE, INTEGER, REAL, NUMBERS, TENSOR = range(5)
ERRORS = None, ValueError, RuntimeError
# In the order of DType in csrc/common/tensor.h.
DTYPES = [
    getattr(torch, name)
    for name in ["float16", "bfloat16", "float32", "float64", "bool", "uint8", "int32", "int64"]
]


def words(*values):
    return struct.pack(f"<{len(values)}q", *values)


def encoded(argument, addresses):
    if argument is None:
        return words(NONE)
    if isinstance(argument, int):
        return words(INTEGER, argument)
    if isinstance(argument, float):
        return words(REAL) + struct.pack("<d", argument)
    if isinstance(argument, list | tuple):
        return words(NUMBERS, len(argument)) + struct.pack(f"<{len(argument)}d", *argument)
    storage = addresses.index(argument.untyped_storage().data_ptr())
    offset, dtype = argument.storage_offset() * argument.element_size(), DTYPES.index(argument.dtype)
    return words(TENSOR, storage, offset, dtype, argument.dim(), *argument.shape, *argument.stride())


@functools.cache
class EmulatedModule:
    def __init__(self):
        self.signature, self.lock = native.cpu_module().signature, threading.Lock()
        self.server = subprocess.Popen(COMMAND, stdin=subprocess.PIPE, stdout=subprocess.PIPE)

    def __getattr__(self, kernel):
        return functools.partial(self.call, kernel.encode())

    def call(self, kernel, threads, device, stream, *arguments):
        storages = [x.untyped_storage() for x in arguments if isinstance(x, torch.Tensor)]
        sent = {x.data_ptr(): ctypes.string_at(x.data_ptr(), x.nbytes()) for x in storages}
        request = [words(len(kernel)), kernel, words(threads, len(sent))]
        request += [words(len(data)) + data for data in sent.values()]
        request += [words(len(arguments)), *(encoded(x, list(sent)) for x in arguments)]
        with self.lock:
            self.server.stdin.write(b"".join(request))
            self.server.stdin.flush()
            status, result, length = struct.unpack("<3q", self.server.stdout.read(24))
            message = self.server.stdout.read(length).decode()
            for address, data in sent.items():
                if (returned := self.server.stdout.read(len(data))) != data:
                    ctypes.memmove(address, returned, len(data))
        if status:
            raise ERRORS[status](message)
        return result
