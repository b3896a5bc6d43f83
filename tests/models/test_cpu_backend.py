"""The CPU's own kernels."""

import pytest
import torch

from gaudi_models.runtime.backends.cpu.backend import widened_linear


@pytest.mark.parametrize("biased", [False, True])
@pytest.mark.parametrize("outputs", [5, 4500], ids=["one block", "three blocks"])
def test_a_widened_product_is_the_exact_one_rounded_once(outputs, biased):
    seeded = torch.Generator().manual_seed(0)
    # Small whole numbers, so that fp32 sums are exact in any order.
    x, weight, bias = (
        torch.randint(-9, 10, shape, generator=seeded).bfloat16()
        for shape in ((2, 5, 1024), (outputs, 1024), (outputs,))
    )
    exact = x.double() @ weight.double().T + (bias.double() if biased else 0)
    assert torch.equal(widened_linear(x, weight, bias if biased else None), exact.bfloat16())
