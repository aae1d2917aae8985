"""What leaves the machine when a service is to tune a model with external data."""

import zipfile

import onnx
import pytest

import loopwright as lw
from loopwright.api.remote import _as_upload
from tests.support.peer import model_of, values

W = values((4, 4))


@pytest.fixture
def blobs(tmp_path):
    """A model and its weights, and beside their folder an empty one."""
    (folder := tmp_path / "blobs").mkdir()
    (tmp_path / "links").mkdir()
    options = {"save_as_external_data": True, "location": "w.bin", "size_threshold": 0}
    onnx.save(model_of("y = Add(x, w)", "float[4] x", w=W), folder / "m.onnx", **options)
    (tmp_path / "links/w.bin").symlink_to(folder / "w.bin")
    return folder


def test_a_model_in_a_download_cache_goes_with_its_weights(blobs, tmp_path):
    (path := tmp_path / "links/m.onnx").symlink_to(blobs / "m.onnx")
    with _as_upload(path) as file, zipfile.ZipFile(file) as archive:
        assert archive.read("w.bin") == W.tobytes()


def test_a_file_outside_the_models_folder_stays(blobs, tmp_path):
    path = (blobs / "m.onnx").rename(tmp_path / "links/m.onnx")
    with pytest.raises(lw.InputError, match="outside the model's folder"), _as_upload(path):
        pass
