import numpy as np
import pytest
import torch

import accelc
from toolkit import cli


@pytest.mark.parametrize(("pixel", "choice", "is_used"), [(0, None, True), (0, False, False), (-9999, None, False)])
def test_winograd_is_used_and_named_unless_the_user_or_a_sample_rules_it_out(pixel, choice, is_used):
    torch.manual_seed(0)
    model = torch.nn.Conv2d(64, 64, 3, padding=1)
    images = torch.randn(9, 64, 24, 24)
    images[8, :, 9, 9] = pixel
    np.save("images.npy", images)
    artifact = accelc.compile(
        model, images[:1], inputs="images.npy", target="cpu", engine="tvm", budget=0, winograd=choice
    )
    report = cli("inspect", artifact.path).stdout
    assert artifact.variants[0].uses_winograd == ("--no-winograd" in report) == is_used
    images[0, 0, 9, 9] = np.nan
    with accelc.tune(artifact.path, engine="tvm", budget=0).load() as session:
        (result,) = session.run({"input": images[:1].numpy()}).values()
    assert (np.isnan(result).any(axis=(0, 1)).sum() > 9) == is_used
