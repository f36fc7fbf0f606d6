import copy
import io

import pytest
import torch
from torch.utils.data import DataLoader, TensorDataset

import geomops
from geomops import PCA, BilinearModel, dct_basis, trajectory_basis
from geomops.shapes import blob
from tests.support import TOLERANCE, assert_close, assert_matches_reference

# One of each method: the Gram matrix, the covariance matrix, and block Krylov.
SHAPES = [(60, 900), (900, 40), (220, 520)]


def samples_of(count, size, decay=1.0):
    rank = min(count, size)
    return (
        5
        + (torch.randn(count, rank) * torch.arange(1, rank + 1) ** -decay)
        @ torch.linalg.qr(torch.randn(size, rank)).Q.T
    )


@pytest.mark.parametrize("shape", SHAPES, ids=str)
@pytest.mark.parametrize("decay", [0.0, 0.25, 1.0, 3.0])
@pytest.mark.parametrize("scale", [1e-6, 1e6])
def test_the_captured_variance_is_within_a_thousandth_of_the_svds(shape, decay, scale):
    samples = samples_of(*shape, decay) * scale
    pca, exact = (
        PCA.fit(samples, 12),
        torch.linalg.svdvals(samples.double() - samples.double().mean(0)) ** 2 / (shape[0] - 1),
    )
    codes = pca.encode(samples).double()
    assert codes.var(0).sum() >= 0.999 * exact[:12].sum()
    assert_close(pca.components @ pca.components.T, torch.eye(12))
    assert_close(pca.variance / exact[:12], torch.ones(12), 1e-2)
    assert_close(pca.explained_variance_ratio.sum(), exact[:12].sum() / exact.sum(), 1e-3)
    assert_close(pca.encode(samples, whiten=True).var(0), torch.ones(12), 1e-2)


def variances_by_svd(samples):
    centered = samples.double() - samples.double().mean(0)
    return torch.linalg.svdvals(centered - centered.mean(0)) ** 2 / (len(samples) - 1)


def moved_faces(count, size, shift, mean=0.0, dtype=torch.float32):
    """Modes of a few centimetres, beside a random translation of every vertex and a common offset."""
    modes = samples_of(count, size).double() - 5
    return (mean + 0.05 * modes + shift * torch.randn(count, 3).double().repeat(1, size // 3)).to(dtype)


@pytest.mark.parametrize("shape", [(48, 900), (60, 900), (900, 42), (240, 531)], ids=str)
@pytest.mark.parametrize(
    ("shift", "mean", "dtype"),
    [
        (0.1, 0, torch.float32),
        (1, 0, torch.float32),
        (300, 0, torch.float32),
        (0, 1000, torch.float32),
        (1e7, 1e8, torch.float64),
    ],
    ids=str,
)
def test_every_variance_is_within_a_percent_however_large_the_first_or_the_mean(shape, shift, mean, dtype):
    samples = moved_faces(*shape, shift, mean, dtype)
    exact = variances_by_svd(samples)[:30]
    for pca in PCA.fit(samples, 30), PCA.fit_batches(iter(samples.split(250)), 30):
        assert (pca.variance / exact - 1).abs().max() < 0.01
        assert not pca.empty.any()
        assert_close(pca.components @ pca.components.T, torch.eye(30))
        assert_close(pca.mean, samples.double().mean(0), 1e-6)
        if shift <= 1:  # Beyond that, rounding the components mixes the first into the others.
            assert (pca.encode(samples.double()).var(0) / exact - 1).abs().max() < 0.01


@pytest.mark.parametrize("size", [1e-3, 0.1, 30, 1e5])
@pytest.mark.parametrize("count", [2, 6, 12])
def test_directions_that_no_probe_of_the_samples_meets(size, count):
    samples = moved_faces(240, 303, shift=100)
    samples[1::2] += size * torch.randn(120, 6) @ torch.randn(6, 303)
    assert (PCA.fit(samples, count).variance / variances_by_svd(samples)[:count] - 1).abs().max() < 0.01


def test_weights_on_samples_with_a_huge_first_component():
    samples, weights = moved_faces(240, 303, shift=100).double(), 0.5 + torch.rand(303).double()
    pca, exact = PCA.fit(samples, 9, weights=weights), variances_by_svd(samples * weights)[:9]
    assert_close([pca.variance / exact, pca.encode(samples).var(0) / exact], torch.ones(2, 9), 2e-3)


@pytest.mark.parametrize("shape", [(60, 900), (900, 42), (240, 303)], ids=str)
def test_variances_on_a_gpu_even_with_tf32(gpu, shape):
    samples, matmul = moved_faces(*shape, shift=1), torch.backends.cuda.matmul
    before = matmul.fp32_precision
    try:
        for precision in "ieee", "tf32":
            matmul.fp32_precision = precision
            found = PCA.fit(samples.to(gpu.device), 30).variance.cpu()
            assert (found / variances_by_svd(samples)[:30] - 1).abs().max() < 0.01
    finally:
        matmul.fp32_precision = before


@pytest.mark.parametrize("spectrum", ["noise", "spike", "ramp"])
def test_variances_of_a_nearly_flat_spectrum(spectrum):
    samples = torch.randn(700, 1500)
    if spectrum != "noise":
        spike = 1 + 0.03 * torch.eye(700)[0]
        samples = torch.linalg.qr(torch.randn(700, 700)).Q * (
            spike if spectrum == "spike" else torch.linspace(1, 0.95, 700)
        )
    for count in 1, 12:
        assert (PCA.fit(samples, count).variance / variances_by_svd(samples)[:count] - 1).abs().max() < 0.01


@pytest.mark.parametrize("shape", SHAPES, ids=str)
@pytest.mark.parametrize("dtype", [torch.float32, torch.float64], ids=str)
def test_empty_components_whiten_to_zero(shape, dtype):
    samples = 10 + torch.randn(shape[0], 5, dtype=dtype) @ torch.randn(5, shape[1], dtype=dtype)
    pca = PCA.fit(samples, 12)
    for model in pca, PCA.from_state_dict(pca.state_dict()).double():
        codes = model.encode(samples, whiten=True)
        assert not codes[:, 5:].any()
        assert_close(codes[:, :5].var(0), torch.ones(5), 1e-3)


def test_a_small_element_beside_a_huge_one_is_not_empty():
    samples = torch.randn(200, 4) * torch.tensor([1e9, 3, 2, 1])
    assert_close(PCA.fit(samples, 4).encode(samples, whiten=True).var(0), torch.ones(4), 1e-3)


@pytest.mark.parametrize(("noise", "unit"), [(0.003, 1e6), (0.03, 1e-6)])
def test_few_noisy_markers_give_codes_as_good_as_with_the_noise_known(device_backend, noise, unit):
    along = torch.linspace(0, 1, 300)
    modes = torch.cos(torch.pi * torch.arange(64.0)[:, None] * along) / torch.arange(1, 65.0)[:, None] ** 1.5
    samples, mask = 0.2 * torch.randn(540, 64) @ modes, torch.zeros(300, dtype=torch.bool)
    mask[torch.randperm(300)[:70]] = True
    truth, seen = samples[500:], samples[500:] + noise * torch.randn(40, 300)
    pca = PCA.fit(samples[:500].to(device_backend.device) * unit, 64)
    codes = pca.encode(seen.to(device_backend.device) * unit, mask=mask.to(device_backend.device))
    covariance = 0.04 * modes.T @ modes
    best = seen[:, mask] @ torch.linalg.solve(
        covariance[mask][:, mask] + noise**2 * torch.eye(70), covariance[mask]
    )
    assert (pca.decode(codes).cpu() / unit - truth).norm() < 1.15 * (best - truth).norm()


def test_25_markers_on_posed_limbs_do_as_well_as_the_posterior_with_the_true_noise():
    vertices, joints = blob(2)[0], torch.linspace(-1, 1, 12)[:, None] * torch.eye(3)[0]
    rotations = geomops.axis_angle_to_matrix(0.1 * torch.randn(340, 12, 3))
    transforms = geomops.kinematic_chain(rotations, joints, list(range(-1, 11)))[1]
    bodies = geomops.skin(vertices, transforms, (-8 * torch.cdist(vertices, joints)).softmax(1))
    known, truth = torch.zeros(len(vertices), 3, dtype=torch.bool), bodies[300:]
    known[geomops.farthest_points(vertices, 25)] = True
    pca, seen = PCA.fit(bodies[:300], 64), truth + 0.003 * torch.randn_like(truth)
    mean, covariance, at = bodies[:300].mean(0), bodies[:300].flatten(1).double().T.cov(), known.flatten()
    gain = torch.linalg.solve(covariance[at][:, at] + 0.003**2 * torch.eye(75), covariance[at])
    best = mean + ((seen - mean)[:, known].double() @ gain).view_as(truth)
    assert (pca.decode(pca.encode(seen, mask=known)) - truth).norm() < 1.1 * (best - truth).norm()


def test_masked_codes_have_gradients():
    pca, mask = PCA.fit(samples_of(30, 20).double(), 6), torch.arange(20) % 3 > 0
    samples = samples_of(2, 20).double().requires_grad_()
    assert torch.autograd.gradcheck(lambda x: pca.encode(x, mask=mask), samples)


@pytest.mark.parametrize(
    "batches",
    [
        lambda x: DataLoader(TensorDataset(x, x), 10),
        lambda x: DataLoader(TensorDataset(x, torch.arange(30)), 10),
        lambda x: DataLoader(x, 10, collate_fn=list),
        lambda x: DataLoader(x, 1, collate_fn=list),
        lambda x: [list(part) for part in x.split(1)],
        lambda x: x,
    ],
)
def test_batches_that_could_mean_another_shape_are_refused(batches):
    with pytest.raises(TypeError, match="batch"):
        PCA.fit_batches(batches(torch.randn(30, 8, 3)), 2)


def test_a_state_of_version_1_loads_with_the_empty_components_that_it_had():
    pca = PCA.fit(torch.randn(20, 2) @ torch.randn(2, 9), 4)
    old = {name: x for name, x in pca.state_dict().items() if name != "empty"} | {"version": torch.tensor(1)}
    other = PCA.fit(torch.randn(20, 9), 4)
    other.load_state_dict(old)
    for model in other, PCA.from_state_dict(old):
        assert model.empty.tolist() == [False, False, True, True]
        assert model.version == 2


@pytest.mark.parametrize("shape", SHAPES, ids=str)
def test_the_order_of_mirror_symmetric_samples_does_not_matter(shape):
    half = samples_of(shape[0], shape[1] // 2)
    samples = torch.stack([half, -half], dim=1)
    assert_close(
        PCA.fit(samples[torch.randperm(shape[0])], 8).components, PCA.fit(samples, 8).components, 1e-3
    )


@pytest.mark.parametrize("shape", SHAPES, ids=str)
def test_streams_give_the_model_of_the_whole(shape):
    samples = samples_of(*shape).view(shape[0], -1, 4)
    whole = PCA.fit(samples, 5, standardize=True)
    for batches in (
        DataLoader(TensorDataset(samples), 37, shuffle=True),
        iter(samples.split(50)),
        (x.numpy() for x in samples.split(50)),
    ):
        streamed = PCA.fit_batches(batches, 5, standardize=True)
        assert_close(
            (streamed.mean, streamed.variance, streamed(samples)),
            (whole.mean, whole.variance, whole(samples)),
            1e-3,
        )


@pytest.mark.parametrize("shape", SHAPES, ids=str)
def test_more_components_than_the_rank(shape):
    samples = torch.randn(shape[0], 2) @ torch.randn(2, shape[1])
    for given in samples, torch.ones_like(samples):
        pca = PCA.fit(given, 6)
        assert_close(pca.components @ pca.components.T, torch.eye(6))
        assert_close(pca.decode(pca.encode(given, whiten=True), whiten=True), given)


@pytest.mark.parametrize("given", TOLERANCE, ids=str)
@pytest.mark.parametrize("own", TOLERANCE, ids=str)
def test_a_model_and_its_input_meet_in_their_common_dtype(own, given):
    pca, common = PCA.fit(torch.randn(9, 20, 3), 4, standardize=True).to(own), torch.promote_types(own, given)
    samples, codes = torch.randn(5, 20, 3).to(given), torch.randn(5, 3).to(given)
    found, exact = (pca.encode(samples), pca.decode(codes)), copy.deepcopy(pca).double()
    assert [x.dtype for x in found] == [common] * 2
    assert_close(found, (exact.encode(samples.double()), exact.decode(codes.double())), TOLERANCE[common])


def test_a_model_of_16_bits_has_gradients_on_each_device(device_backend):
    pca, samples = PCA.fit(torch.randn(9, 50, 3), 5, standardize=True).bfloat16(), torch.randn(7, 50, 3)
    exact = copy.deepcopy(pca).double()
    assert_matches_reference(
        pca.to(device_backend.device), exact, [device_backend.tensor(samples, torch.bfloat16)]
    )


def test_weights_and_standardising_let_small_elements_count():
    samples = torch.randn(500, 1) * torch.tensor([0, 0, 1.0, 1, 1, 0]) + torch.randn(500, 1) * torch.tensor(
        [90.0, 80, 0, 0, 0, 0]
    )
    assert PCA.fit(samples, 1).components[0, :2].norm() > 0.99
    for options in {"standardize": True}, {"weights": [1, 1, 500, 500, 500, 1]}:
        assert PCA.fit(samples, 1, **options).components[0, 2:].norm() > 0.95
        assert_close(PCA.fit(samples, 2, **options)(samples), samples)


def test_a_model_by_hand():
    parts = [1.0, 1.0], [2.0, 0.5], [[0.0, 1.0], [1.0, 0.0]], [9.0, 4.0], 26.0
    pca, sample = PCA(*map(torch.tensor, parts)), torch.tensor([3.0, 13.0])
    assert pca.encode(sample).tolist() == [6, 4] and pca.explained_variance_ratio.tolist() == pytest.approx(
        [9 / 26, 4 / 26]
    )
    assert_close(pca.encode(sample, whiten=True), [2, 2])
    assert pca.decode(torch.tensor([2.0]), whiten=True).tolist() == [1, 13]


def test_standardising_divides_by_the_deviation_down_to_a_floor():
    samples = torch.tensor([[-1.0], [0.0], [1.0]]) * torch.tensor([100, 0.1, 1e-3])
    assert PCA.fit(samples, 1, standardize=True).scale.tolist() == pytest.approx([0.01, 10, 100])


def test_partly_missing_samples():
    pca, codes = PCA.fit(samples_of(50, 90).view(50, 30, 3), 7), torch.randn(4, 7)
    samples = pca.decode(codes, whiten=True)
    for mask in torch.rand(4, 30, 3) < 0.5, torch.rand(30, 1) < 0.5:
        assert_close(pca.encode(samples.masked_fill(~mask, torch.nan), mask=mask, whiten=True), codes, 1e-4)
    assert not pca.encode(samples, mask=torch.zeros(30, 3, dtype=torch.bool)).any()


def test_state_dicts_round_trip_and_carry_a_version():
    clips = [torch.randn(40, 5, 3).cumsum(0)]
    for model, sample in (
        (PCA.fit(clips[0], 4, standardize=True), clips[0]),
        (BilinearModel.fit(clips, 8, 3, 4, basis="pca"), clips[0][:8]),
    ):
        file = io.BytesIO()
        torch.save(model.state_dict(), file)
        state = torch.load(io.BytesIO(file.getvalue()), weights_only=True)
        assert_close(type(model).from_state_dict(state)(sample), model(sample), 0)
        for load in type(model).from_state_dict, model.load_state_dict:
            with pytest.raises(ValueError, match="version 7"):
                load(state | {"version": torch.tensor(7)})


@pytest.mark.parametrize(
    ("call", "message"),
    [
        (lambda: PCA.fit([torch.ones(3), torch.ones(4)], 1), r"sample 1 has shape \(4,\)"),
        (lambda: PCA.fit_batches([torch.ones(2, 3), torch.ones(2, 4)], 1), r"samples of shape \(4,\)"),
        (lambda: PCA.fit(torch.tensor([[1, 2], [3, torch.nan]]), 1), "element 1 of one is NaN"),
        (lambda: PCA.fit(torch.rand(5, 9), 5), "5 samples.*at most 4"),
        (lambda: PCA.fit(torch.rand(5, 2), 3), "at most 2"),
        (lambda: PCA.fit(torch.rand(5, 2), 1, weights=[1, 0]), "weights must be positive"),
        (lambda: PCA.fit_batches([], 1), "empty"),
        (lambda: PCA.fit(torch.rand(5, 2), 1).encode(torch.ones(3)), r"\(\.\.\., 2\)"),
        (lambda: dct_basis(4, 5), "at most 4"),
        (lambda: trajectory_basis([torch.ones(3, 2)], 4, 2), "at least 4 frames"),
    ],
)
def test_bad_input(call, message):
    with pytest.raises((TypeError, ValueError), match=message):
        call()


def test_a_model_keeps_everything_on_one_device_and_names_what_is_elsewhere():
    samples = samples_of(9, 6).float()
    model = PCA.fit(samples, 2)
    parts = model.mean, model.scale, model.components, model.variance, model.total_variance
    moved = BilinearModel(dct_basis(4, 2), PCA(*(x.to("meta") for x in parts)))
    assert all(x.is_meta for x in moved.state_dict().values())
    for name, call in (
        ("samples", lambda: model.encode(samples.to("meta"), mask=samples > 0)),
        ("mask", lambda: model.encode(samples, mask=(samples > 0).to("meta"))),
        ("codes", lambda: model.decode(torch.ones(2, device="meta"))),
    ):
        with pytest.raises(ValueError, match=f"{name} is on meta, but the model is on cpu"):
            call()
