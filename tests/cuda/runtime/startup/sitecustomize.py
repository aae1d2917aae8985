"""With this folder on their path, measuring processes start with the mock driver too."""

from tests.support.gpu.mock_driver import install

install(setattr)
