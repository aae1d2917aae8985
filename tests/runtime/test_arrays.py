import numpy as np
import pytest

from loopwright.errors import InputError, ResourceError
from loopwright.runtime import buffers
from loopwright.runtime.arrays import as_array


class OnlyDLPack:
    def __init__(self, array):
        self.__dlpack__, self.__dlpack_device__ = array.__dlpack__, array.__dlpack_device__


@pytest.mark.parametrize(
    ("value", "dtype"),
    [
        (np.arange(3, dtype="int32"), "int64"),
        (np.arange(3, dtype="int16"), "float32"),
        (np.arange(3, dtype="uint8"), "float16"),
        (np.arange(3, dtype=">f4"), "float32"),
        (np.arange(6.0).reshape(2, 3).T, "float64"),
        (np.float16(1.5), "float32"),
        (np.array([True]), "uint8"),
        ([[1, 2]], "int8"),
        (0.1, "float32"),
        ([float("nan"), float("inf")], "float16"),
        ([], "int64"),
    ],
)
def test_lossless_values_convert(value, dtype):
    array = as_array(value, dtype, "x")
    np.testing.assert_array_equal(array, np.asarray(value).astype(dtype), strict=True)
    assert array.flags.c_contiguous and array.dtype is np.dtype(dtype)


@pytest.mark.parametrize(
    ("value", "dtype"),
    [
        (np.zeros(1), "float32"),
        (np.zeros(1, "int64"), "float64"),
        (np.zeros(1, "int32"), "float32"),
        (np.zeros(1, "int8"), "uint64"),
        (np.zeros(1, "uint8"), "bool"),
        (np.zeros(1, "complex64"), "float64"),
        (np.ma.masked_array([1.0]), "float64"),
        ([300], "int8"),
        ([1.5], "int64"),
        ([2**24 + 1], "float32"),
        (1e300, "float32"),
        (2**70, "int64"),
        ([[1], [1, 2]], "int64"),
        ("1", "int64"),
    ],
)
def test_other_values_are_refused_by_name(value, dtype):
    with pytest.raises(InputError, match=r"^input x "):
        as_array(value, dtype, "input x")


def test_dlpack_and_read_only_tensors_are_not_copied():
    x = np.arange(4, dtype="float32")
    assert np.shares_memory(as_array(OnlyDLPack(x), "float32", "x"), x)
    x.flags.writeable = False
    assert as_array(x, "float32", "x") is x


def test_buffers_are_aligned():
    for shape in [(), (0,), (3, 5), (100_001,)]:
        array = buffers.empty(shape, "float16")
        assert array.shape == shape and buffers.address(array) == array.ctypes.data
        assert array.ctypes.data % 64 == 0
        assert buffers.address(buffers.aligned_copy(array)) % 64 == 0
    with pytest.raises(ResourceError, match="cannot allocate"):
        buffers.empty((2**40, 2**40), "float32")


def test_a_guarded_float_array_starts_as_nan():
    guarded = buffers.Guarded((2, 3), "float32")
    assert np.isnan(guarded.array).all()
    guarded.array[...] = 1
    assert guarded.intact()
