import pytest

from workshops import Workshop


@pytest.fixture
def workshop(tmp_path):
    return Workshop(tmp_path)
