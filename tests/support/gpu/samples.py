"""Small computations, and tensors that another library has on the GPU."""

import numpy as np

import loopwright as lw
from loopwright.cuda.runtime.arrays import DeviceArray, on_device
from loopwright.cuda.runtime.device import Pointer, the_device


def matmul(constant=False):
    n, k = lw.dim("n"), lw.reduce_axis(24, "k")
    a = lw.placeholder((n, 24), name="A")
    b = lw.placeholder((24, 20), name="B", constant=constant)
    return lw.ComputeDAG([a, b, lw.compute((n, 20), lambda i, j: lw.sum(a[i, k] * b[k, j], k))])


def on_gpu(body, *types, **options):
    return lw.compile(
        lw.graph.trace(body, *types), **{"target": "cuda", "records": False, **options}
    )


class Foreign:
    """It offers DLPack and nothing else, as a PyTorch tensor does for our purposes."""

    def __init__(self, array, offset=0):
        padded = np.concatenate([np.zeros(offset, np.uint8), array.reshape(-1).view(np.uint8)])
        with (device := the_device()).locked():
            block = on_device(device, padded).pointer.block
        self._array = DeviceArray(Pointer(block, offset), array.shape, array.dtype)
        self.__dlpack__ = self._array.__dlpack__
        self.__dlpack_device__ = self._array.__dlpack_device__
