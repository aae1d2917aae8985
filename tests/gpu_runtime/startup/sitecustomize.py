"""With this folder on their path, measuring processes start with the mock driver too."""

from tests.gpu_runtime.mock_driver import install

install(setattr)
