"""Each route through the experts, against the sum that defines them."""

from functools import partial

import pytest
import torch
import torch.nn.functional as F

from gaudi_models.runtime.backends import experts as routes
from gaudi_models.suite.samples.weights import draw

ROUTES = {
    "gathered": routes.gathered_experts,
    "gathered_for_inductor": partial(routes.gathered_experts, fusing=True),
    "dense": routes.dense_experts,
    "looped": partial(routes.looped_experts, linear=F.linear),
    "grouped": routes.grouped_experts,
}


@pytest.mark.parametrize("tokens", [1, 37])
@pytest.mark.parametrize("route", ROUTES)
def test_a_route_weighs_the_chosen_experts_and_lets_an_idle_one_be(route, tokens):
    gate, up, down = (draw(name, 6, *shape) / 6 for name, shape in (("g", (40, 32)), ("u", (40, 32)), ("d", (32, 40))))
    x, (weights, chosen) = (
        draw("x", tokens, 32),
        draw("r", tokens, 6).index_fill(1, torch.tensor(2), -9).softmax(1).topk(3),
    )
    experts = routes.ExpertWeights(gate.bfloat16(), up.bfloat16(), down.bfloat16(), "silu")
    every = (F.silu(x @ gate.mT) * (x @ up.mT)) @ down.mT
    wanted = (every[chosen, torch.arange(tokens)[:, None]] * weights[..., None]).sum(1)
    torch.testing.assert_close(ROUTES[route](x.bfloat16(), chosen, weights, experts).float(), wanted, atol=0.03, rtol=0)
