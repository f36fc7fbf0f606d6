import pytest
import torch

from geomops import BilinearModel, dct_basis, trajectory_basis
from tests.support import assert_close


def test_the_dct_is_scipys():
    fft = pytest.importorskip("scipy.fft")
    assert_close(dct_basis(11, 4), fft.dct(torch.eye(11).numpy(), norm="ortho")[:, :4])


def test_the_basis_of_a_random_walk_is_the_dct():
    learned = trajectory_basis([torch.randn(300, 400).cumsum(0), torch.randn(30, 4, 3).cumsum(0)], 20, 6)
    assert_close(learned, dct_basis(20, 6), 0.05)
    assert_close(learned.T @ learned, torch.eye(6))


@pytest.mark.parametrize(("length", "frames"), [(1, 1), (2, 2), (9, 4), (19, 4), (20, 20), (97, 23)])
def test_a_learned_basis_is_the_pca_of_all_windows(length, frames):
    clip, count = 1e6 + torch.randn(length, 30, dtype=torch.float64).cumsum(0), min(frames, 4)
    windows = clip.unfold(0, frames, 1).flatten(0, 1)
    expected = torch.linalg.svd(windows - windows.mean(1, keepdim=True), full_matrices=False).Vh[: count - 1]
    learned = trajectory_basis([clip], frames, count)
    assert_close((expected @ learned[:, 1:]).abs(), torch.eye(count - 1), 1e-7)
    assert_close(learned[:, 0], torch.full((frames,), frames**-0.5))


@pytest.mark.parametrize("basis", ["dct", "pca"])
def test_a_bilinear_model_has_the_basis_that_is_asked_for(basis):
    clip = torch.randn(12, 1) * torch.tensor([1.0, 2.0]) + torch.tensor([[9.0], [-9.0]]).repeat(6, 1)
    model = BilinearModel.fit([clip], 4, 2, 1, basis=basis)
    expected = [0.5, 0.5, 0.5, 0.5] if basis == "pca" else [0.6533, 0.2706, 0.2706, 0.6533]
    assert_close(model.trajectories[:, 1].abs(), expected, 0.05)


def test_a_bilinear_sequence_is_reproduced():
    shapes, coefficients = torch.randn(3, 12), torch.randn(9, 4, 3)
    clips = (7 + dct_basis(16, 4) @ coefficients @ shapes).view(9, 16, 4, 3)
    model = BilinearModel.fit(clips, 16, 4, 3)
    assert model.encode(clips).shape == (9, 4, 3)
    assert_close(model(clips), clips)
