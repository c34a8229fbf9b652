"""Has CPU tensors pose as CUDA ones, in a process that has loaded the GPU simulator."""

import ctypes
import os

from rowferry.torch._comm import cuda


class Simulator:
    def __init__(self, gpu):
        self.library = ctypes.CDLL(os.environ["ROWFERRY_CUDA_LIBRARY"])
        self.library.simulator_new_stream.restype = ctypes.c_void_p
        self.gpu = gpu
        # What torch's current stream would be.
        self.stream = 0
        cuda.is_on_gpu = lambda _: True
        cuda.gpu_and_stream = lambda _: (self.gpu, self.stream)

    def count(self, what):
        return getattr(self.library, f"simulator_{what}")()

    def new_stream(self):
        return self.library.simulator_new_stream(self.gpu)

    def copy_late(self, target, source):
        """Queues a slow copy on the current stream."""
        pointers = map(ctypes.c_void_p, [self.stream, target.data_ptr(), source.data_ptr()])
        self.library.simulator_copy_late(*pointers, ctypes.c_size_t(source.nbytes))
