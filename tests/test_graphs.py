"""The shared tensor comparison, on which the kernel tests depend."""

import pytest
import torch
from graphs import assert_all_close


@pytest.mark.parametrize("scale", [1e-8, 1e-5, 1, 1e5])
def test_assert_all_close_uses_relative_error_at_every_scale(scale):
    expected = scale * torch.randn(5)
    assert_all_close([expected * 1.0005], [expected], 1e-3)
    for actual in (expected * 1.002, torch.zeros(5), torch.full((5,), torch.nan)):
        with pytest.raises(AssertionError, match="Tensor 0"):
            assert_all_close([actual], [expected], 1e-3)
