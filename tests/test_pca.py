import io

import pytest
import torch
from torch.utils.data import DataLoader, TensorDataset

from geomops import PCA, BilinearModel, dct_basis, trajectory_basis

from .support import assert_close

# One of each method: the Gram matrix, the covariance matrix, and block Krylov.
SHAPES = [(60, 900), (900, 40), (700, 800)]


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


def test_weights_and_standardising_let_small_elements_count():
    samples = torch.randn(500, 1) * torch.tensor([0, 0, 1.0, 1, 1, 0]) + torch.randn(500, 1) * torch.tensor(
        [90.0, 80, 0, 0, 0, 0]
    )
    assert PCA.fit(samples, 1).components[0, :2].norm() > 0.99
    for options in {"standardize": True}, {"weights": [1, 1, 500, 500, 500, 1]}:
        assert PCA.fit(samples, 1, **options).components[0, 2:].norm() > 0.95
        assert_close(PCA.fit(samples, 2, **options)(samples), samples)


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


def test_the_dct_is_scipys():
    fft = pytest.importorskip("scipy.fft")
    assert_close(dct_basis(11, 4), fft.dct(torch.eye(11).numpy(), norm="ortho")[:, :4])


def test_the_basis_of_a_random_walk_is_the_dct():
    learned = trajectory_basis([torch.randn(300, 400).cumsum(0), torch.randn(30, 4, 3).cumsum(0)], 20, 6)
    assert_close(learned, dct_basis(20, 6), 0.05)
    assert_close(learned.T @ learned, torch.eye(6))


def test_a_bilinear_sequence_is_reproduced():
    shapes, coefficients = torch.randn(3, 12), torch.randn(9, 4, 3)
    clips = (7 + dct_basis(16, 4) @ coefficients @ shapes).view(9, 16, 4, 3)
    model = BilinearModel.fit(clips, 16, 4, 3)
    assert model.encode(clips).shape == (9, 4, 3)
    assert_close(model(clips), clips)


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
