import warnings

import pytest
import torch
from torch import nn

from accelc.runtime.errors import AccelcWarning

pytestmark = pytest.mark.xdist_group("training")


class Scorer(nn.Module):
    def __init__(self, when_exported):
        super().__init__()
        torch.manual_seed(0)
        self.layer, self.when_exported = nn.Linear(6, 3), when_exported

    def forward(self, x):
        return self.layer(self.when_exported(x) if torch.compiler.is_exporting() else x)


def test_a_step_that_differs_only_on_large_values_is_reported(stepper_of):
    with pytest.warns(
        AccelcWarning, match="differs from PyTorch on values a hundred times larger, in step 1"
    ) as caught:
        stepper_of(Scorer(lambda x: x.clamp(-30, 30)), torch.randn(32, 6))
    assert sum("differs" in str(warning.message) for warning in caught) == 1


def test_a_step_that_is_right_has_no_warning(stepper_of):
    with warnings.catch_warnings(action="error", category=AccelcWarning):
        assert stepper_of(Scorer(lambda x: x), torch.randn(32, 6)).training.batch == 32
