"""Each of the CPU's own kernels against plain torch in fp64, for each instruction set that this processor has."""

from unittest.mock import patch

import pytest
import torch
import torch.nn.functional as F

from gaudi_models.base.options import RunOptions
from gaudi_models.errors import DeviceError
from gaudi_models.runtime.backends import create_backend
from gaudi_models.runtime.backends.attention import Scoring
from gaudi_models.runtime.backends.cpu import kernels, library
from gaudi_models.runtime.backends.cpu.slabs import SlabWeight
from gaudi_models.runtime.backends.packed import Codes

SETS = ["DEFAULT", "AVX2", "AVX512"]
OURS = torch.backends.cpu.get_cpu_capability()
ATEN = torch.ops.aten


def forget_the_library():
    for cached in (library.library, library.can_build, library._address):
        cached.cache_clear()


@pytest.fixture(scope="module", params=SETS[: SETS.index(OURS) + 1] if OURS in SETS else [OURS])
def instructions(request):
    forget_the_library()
    with patch.object(torch.backends.cpu, "get_cpu_capability", lambda: request.param):
        library.library()
    yield
    forget_the_library()


@pytest.fixture(params=library.DTYPES, ids=str)
def draw(request, instructions):
    """Three threads share no size evenly."""
    generator, threads = torch.Generator().manual_seed(0), torch.get_num_threads()
    torch.set_num_threads(3)
    yield lambda *shape: torch.randn(shape, generator=generator).to(request.param)
    torch.set_num_threads(threads)


def assert_rounded_once(found, exact):
    step = 2**-8 if found.dtype == torch.bfloat16 else 1e-6
    torch.testing.assert_close(found.double(), exact, rtol=step, atol=2e-6 * float(exact.abs().max()))


@pytest.mark.parametrize(("rows", "inputs", "outputs"), [(1, 64, 16), (7, 100, 27), (32, 5, 2)])
def test_linear(draw, rows, inputs, outputs):
    x, weight, bias = draw(1, rows, inputs), draw(outputs, inputs), draw(outputs)
    assert_rounded_once(kernels.linear(x, weight, None)(), F.linear(x.double(), weight.double()))
    assert_rounded_once(kernels.linear(x, weight, bias)(), F.linear(x.double(), weight.double(), bias.double()))


@pytest.mark.parametrize(("rows", "block", "outputs"), [(1, 8, 16), (11, 64, 70)])
def test_four_bits(draw, rows, block, outputs):
    generator = torch.Generator().manual_seed(1)
    codes, zeros = (torch.randint(16, (n, outputs), generator=generator).byte() for n in (128, 128 // block))
    stored, x = Codes(codes, zeros, draw(*zeros.shape).half().float(), 4), draw(rows, 128)
    weight, exact = SlabWeight.of(stored), x.double() @ stored.dequantized().double()
    assert_rounded_once(kernels.slab_linear(x, weight)()[:, :outputs], exact)
    assert_rounded_once(weight.multiply(x.float(), F.linear)[:, :outputs], exact)


@pytest.mark.parametrize("offset", [0, 1])
def test_rms_norm(draw, offset):
    x, weight = draw(2, 2, 75), draw(75)
    exact = F.rms_norm(x.double(), [75], weight.double() + offset, 0.01)
    assert_rounded_once(kernels.rms_norm(x, weight, 0.01, offset)(), exact)


def test_rotating_heads_that_are_part_of_a_fused_projection(draw):
    x, cos, sin = draw(2, 9, 1, 22)[:, 2:7], draw(2, 1, 1, 22).float(), draw(2, 1, 1, 22).float()
    first, second = x.double().chunk(2, -1)
    assert_rounded_once(kernels.rotate(x, cos, sin)(), x.double() * cos + torch.cat([-second, first], -1) * sin)


@pytest.mark.parametrize("scale", [0.2, 60])
def test_attention_sees_only_what_the_mask_allows(draw, scale):
    q, (k, v) = draw(2, 6, 1, 40).round(), draw(2, 2, 2, 50, 40)[..., :45, :]
    k.round_()  # Whole numbers keep large scores exact.
    mask = torch.ones(2, 1, 1, 45, dtype=torch.bool)
    mask[0, ..., :3] = mask[1, ..., 10:13] = mask[1, ..., 38:] = False
    exact = F.scaled_dot_product_attention(q.double(), k.double(), v.double(), mask, scale=scale, enable_gqa=True)
    assert_rounded_once(kernels.attend(q, k, v, mask, Scoring(scale))(), exact)


@pytest.mark.parametrize("op", [ATEN.add.Tensor, ATEN.mul.Tensor, ATEN.silu.default], ids=str)
def test_elementwise_ops_at_any_size_of_value(draw, op):
    x = draw(200) * 20
    x[:9] = torch.tensor([0, -87.5, 88.5, -200, 200, -3e38, 1e38, torch.inf, torch.nan])
    inputs = [x] if op is ATEN.silu.default else [x, draw(200)]
    torch.testing.assert_close(kernels.OF_TORCH[op](*inputs)(), op(*inputs), rtol=2e-6, atol=1e-30, equal_nan=True)


def test_a_write_changes_its_slot_alone_and_none_beyond_the_cache(draw):
    cache, states, write = draw(2, 3, 5, 8), draw(2, 3, 1, 8), kernels.OF_TORCH[ATEN.index_copy_.default]
    expected = cache.index_copy(2, torch.tensor([4]), states)
    write(cache, 2, torch.tensor([4]), states)()
    for slot in (-1, 5):
        with pytest.raises(IndexError, match="a slot that the KV cache lacks"):
            write(cache, 2, torch.tensor([slot]), states)()
    assert torch.equal(cache, expected)


def test_what_a_kernel_cannot_take_is_left_to_torch():
    x, heads, mask = torch.ones(4, 4), torch.ones(1, 1, 1, 4), torch.ones(1, 1, 1, 1, dtype=torch.bool)
    assert kernels.linear(x.T, x, None) is None
    assert kernels.linear(x.half(), x.half(), None) is None
    assert kernels.linear(x, x, torch.ones(4).bfloat16()) is None
    assert kernels.OF_TORCH[ATEN.add.Tensor](x, x[0]) is None
    assert kernels.attend(heads, heads, heads, mask, Scoring(1, cap=30)) is None
    assert kernels.attend(heads, heads, heads, mask, Scoring(1, sinks=torch.ones(1))) is None


def test_only_graphs_need_a_compiler_that_works(monkeypatch, request):
    request.addfinalizer(forget_the_library)
    forget_the_library()
    monkeypatch.setattr(library, "find_cxx", lambda: "false")
    with pytest.raises(DeviceError, match="false cannot build kernels"):
        create_backend(RunOptions(graphs=True))
    backend, x = create_backend(RunOptions(dtype="bfloat16")), torch.ones(256, 256, dtype=torch.bfloat16)
    backend.slow_bf16 = True
    with torch.no_grad():
        assert torch.equal(backend.linear(x[:1], x), x[:1] * 256)
