import pytest

from workshops import GpuWorkshop


@pytest.fixture
def workshop(tmp_path):
    return GpuWorkshop(tmp_path)
