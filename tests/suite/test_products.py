"""The reference's faster products are the same sums."""

import pytest
import torch
import torch.nn.functional as F

from gaudi_models.suite.reference.products import OneDnnProducts, SplitProducts


@pytest.mark.parametrize("biased", [False, True])
@pytest.mark.parametrize(("dtype", "mode"), [(torch.float32, OneDnnProducts()), (torch.bfloat16, SplitProducts(1))])
def test_a_large_product_is_the_exact_one_rounded_once(dtype, mode, biased):
    seeded = torch.Generator().manual_seed(0)
    # Small whole numbers, so that fp32 sums are exact in any order.
    shapes = [(2, 5, 1024), (4500, 1024), (4500,)][: 2 + biased]
    inputs = [torch.randint(-9, 10, shape, generator=seeded).double() for shape in shapes]
    with torch.no_grad(), mode:
        found = F.linear(*(each.to(dtype) for each in inputs))
    assert torch.equal(found, F.linear(*inputs).to(dtype))
