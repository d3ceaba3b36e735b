import pytest
import torch

from mpconsole.backends.formats import quantize
from mpconsole.backends.formats.blocks import SHARED_EXPONENT
from mpconsole.backends.formats.grids import exponent_grid, packed_grid, spread
from mpconsole.backends.formats.products import cast_weights
from mpconsole.backends.model.curvature import Curvature, Moments
from mpconsole.backends.model.feedback import Across, Along, Slab, round_slabs, round_with_feedback
from mpconsole.core.precision.targets import SURVIVE_A_CAST

BFP4 = exponent_grid(SHARED_EXPONENT["bfloat4_b"])


def round_matrix(matrix, curvature, grid, axis, at_once=1):
    slabs = round_slabs(matrix, curvature, grid, axis, at_once=at_once)
    return torch.cat([values for values, _ in slabs])


def fed_back(matrix, across, along, grid, shard=0):
    slab = Slab(matrix, Across(across), Along(along, grid, shard))
    return round_with_feedback([slab], grid)[0][0]


@pytest.fixture(autouse=True)
def seeded():
    torch.manual_seed(0)


def correlated(tokens, size):
    return torch.randn(tokens, 6) @ torch.randn(6, size) + 0.3 * torch.randn(tokens, size)


def covariance(size):
    vectors = correlated(1000, size)
    return vectors.T @ vectors / len(vectors)


def test_roundable_formats_are_those_with_a_shared_exponent():
    assert set(SURVIVE_A_CAST) == set(SHARED_EXPONENT)


@pytest.mark.parametrize("axis", ["output", "input"])
@pytest.mark.parametrize("name", ["bfloat8_b", "bfloat4_b", "mxfp4"])
def test_results_pass_through_the_cast_and_harm_unseen_tokens_less(name, axis):
    matrix = torch.randn(100, 70) * torch.rand(100, 1)  # two slabs, and ragged on both axes
    inputs, gradient = correlated(4000, 70), correlated(4000, 100)
    seen = Curvature([64, 36], 70, "cpu")
    seen.observe(inputs[:2000], gradient[:2000])
    rounded = round_matrix(matrix, seen, exponent_grid(SHARED_EXPONENT[name]), axis)

    def harm(values):
        return ((inputs[2000:] @ (values - matrix).T) * gradient[2000:]).sum(1).square().mean()

    assert torch.equal(rounded.bfloat16().float(), rounded)
    assert torch.equal(cast_weights(rounded, name, axis), rounded)
    assert harm(rounded) < 0.25 * harm(cast_weights(matrix, name, axis))


@pytest.mark.parametrize("name", ["nvfp4", "int4", "mxfp8", "fp8_row", "fp8_block", "fp8_tensor"])
def test_values_are_codes_times_scales_that_a_checkpoint_can_hold(name):
    matrix, across, along = torch.randn(150, 384), covariance(150), covariance(384)
    matrix[0], matrix[1, :128] = 0, 1e-9
    grid = packed_grid(name, 384, matrix.abs().max().item())
    slab = Slab(matrix, Across(across), Along(along, grid))
    ((values, scales),) = round_with_feedback([slab], grid)
    each = spread(scales[..., 0], grid.size, 384)
    assert torch.equal(grid.elements.nearest(values / each) * each, values)
    assert torch.equal(grid.storable(scales), scales)
    errors = (matrix - own for own in (values, grid.cast(matrix).values(grid.size)))
    ours, plain = ((error.T @ across @ error @ along).trace() for error in errors)
    assert ours < 0.1 * plain


@pytest.mark.parametrize("axis", ["output", "input"])
@pytest.mark.parametrize("grid", [BFP4, packed_grid("fp8_tensor", 70, 5.0)])
def test_slabs_that_take_their_steps_together_end_as_they_would_apart(grid, axis):
    matrix, seen = torch.randn(110, 70), Curvature([32, 32, 32, 14], 70, "cpu")
    seen.observe(correlated(2000, 70), correlated(2000, 110))
    apart, together = (round_matrix(matrix, seen, grid, axis, at_once) for at_once in (1, 2))
    assert (apart == together).float().mean() > 0.99


def test_mxfp4_passes_through_the_cast_of_compressed_tensors_too():
    library = pytest.importorskip("compressed_tensors.quantization")
    from compressed_tensors.quantization.utils import calculate_qparams

    grid = exponent_grid(SHARED_EXPONENT["mxfp4"])
    scheme = library.preset_name_to_scheme("MXFP4", ["Linear"])
    rounded = fed_back(torch.randn(64, 128), covariance(64), covariance(128), grid)
    blocks = rounded.unflatten(1, (-1, grid.size))
    scale, zero = calculate_qparams(blocks.amin(-1), blocks.amax(-1), scheme.weights)
    assert torch.equal(library.fake_quantize(rounded, scale, zero, scheme.weights), rounded)


def test_feedback_along_each_axis_adds_to_the_other():
    matrix, across, along = torch.randn(48, 128), covariance(48), covariance(128)

    def loss(*assumed):
        error = matrix - fed_back(matrix, *assumed, BFP4)
        return (error.T @ across @ error @ along).trace()

    both = loss(across, along)
    assert both < 0.6 * loss(across, torch.eye(128)) < 0.3 * loss(torch.eye(48), torch.eye(128))
    assert both < 0.6 * loss(torch.eye(48), along)


def test_weights_on_the_grid_stay_where_they_are():
    matrix = quantize(torch.randn(20, 48), "bfp4")
    assert torch.equal(fed_back(matrix, covariance(20), covariance(48), BFP4), matrix)


def test_a_block_clips_its_largest_value_when_the_rest_gain_more():
    matrix = torch.tensor([[4.0] + [0.5] * 15])
    rounded = fed_back(matrix, torch.eye(1), torch.eye(16), BFP4)
    assert rounded.tolist() == [[3.5] + [0.5] * 15]


def test_an_expert_that_saw_no_token_is_no_worse_than_plainly_rounded():
    matrix = torch.randn(32, 32)
    rounded = round_matrix(matrix, Curvature([32], 32, "cpu"), BFP4, "input")
    assert (rounded - matrix).norm() <= (quantize(matrix, "bfp4") - matrix).norm()


@pytest.mark.parametrize("tokens", [1, 3000])
def test_idle_huge_and_identical_features_in_bfloat16_are_survived(tokens):
    inputs = torch.randn(tokens, 1).expand(tokens, 300) * torch.rand(300)
    inputs[:, 0], inputs[:, 1] = 0, 1e4
    gradient = correlated(tokens, 32)
    gradient[1::2] = 0
    seen = Curvature([32], 300, "cpu")
    seen.observe(inputs.bfloat16(), gradient.bfloat16())
    matrix = torch.randn(32, 300)
    rounded, plain = round_matrix(matrix, seen, BFP4, "output"), quantize(matrix.T, "bfp4").T
    harms = [((inputs @ (q - matrix).T) * gradient).sum(1).norm() for q in (rounded, plain)]
    assert harms[0] < harms[1]
    if tokens == 1:
        assert (rounded - matrix).norm() < 1.1 * (plain - matrix).norm()


def test_strips_hold_the_whole_sum_of_products():
    vectors = correlated(50, 400)
    moments = Moments(400, 1.0, "cpu")
    for part in vectors.split(20):
        moments.add(part)
    total = vectors.T @ vectors
    estimate = moments.estimate() * total.diagonal().median()
    torch.testing.assert_close(estimate.triu(1), total.triu(1), atol=1e-2, rtol=1e-4)
