"""Sparse products in torch and SciPy. Each gets its matrix and the transpose prebuilt."""

import torch

from benchmarks.case import Peer, compiled, library


def as_csr(matrix):
    """With 32-bit indices, which MKL and cuSPARSE take without converting."""
    matrix = matrix.to_sparse_csr()
    indices = matrix.crow_indices().int(), matrix.col_indices().int()
    return torch.sparse_csr_tensor(*indices, matrix.values(), matrix.shape, check_invariants=False)


def block_diagonal(matrix, batch):
    size = torch.tensor(matrix.shape, device=matrix.device)[:, None]
    indices = torch.cat([matrix.indices() + i * size for i in range(batch)], dim=1)
    shape = [batch * side for side in matrix.shape]
    return torch.sparse_coo_tensor(
        indices, matrix.values().repeat(batch), shape, check_invariants=False
    ).coalesce()


class WithTranspose(torch.autograd.Function):
    """Left to itself, torch.sparse transposes the matrix in every backward."""

    @staticmethod
    def forward(context, x, matrix, transpose):
        context.transpose = transpose
        return matrix @ x

    @staticmethod
    def backward(context, gradient):
        return context.transpose @ gradient.contiguous(), None, None


def product_with(coo, layout=lambda matrix: matrix):
    matrix, transpose = layout(coo), layout(coo.t().coalesce())
    return lambda x: WithTranspose.apply(x, matrix, transpose) if x.requires_grad else matrix @ x


def over_columns(product):
    def multiply(x):
        if x.dim() == 2:
            return product(x)
        return product(x.transpose(0, 1).flatten(1)).view(-1, *x.shape[::2]).transpose(0, 1)

    return multiply


def over_blocks(product):
    return lambda x: product(x.flatten(0, 1)).view(len(x), -1, x.shape[-1])


def by_scipy(coo):
    from scipy.sparse import csr_array

    matrix = csr_array((coo.values().numpy(), coo.indices().int().numpy()), shape=coo.shape)
    return over_columns(lambda x: torch.from_numpy(matrix @ x.numpy()))


def by_index_add(coo):
    """torch.compile takes no sparse tensor, so this is the form that it gets."""
    (rows, columns), values, count = coo.indices().clone(), coo.values().clone()[:, None], coo.shape[0]

    def multiply(x):
        return x.new_zeros(*x.shape[:-2], count, x.shape[-1]).index_add(
            -2, rows, x.index_select(-2, columns) * values
        )

    return multiply


def product_peers(setting, matrix, batch, job=lambda multiply: multiply):
    """Peers of job(multiply). A batch becomes either more columns or a block-diagonal matrix."""
    coo = matrix.to(setting.device, setting.wide).to_sparse_coo().coalesce()
    dtype, wide = setting.dtype, setting.wide

    def use(multiply):
        """torch has no 16-bit sparse product on CPU, so that one goes through float32."""
        return job(multiply if dtype == wide else lambda x: multiply(x.to(wide)).to(dtype))

    peers = {
        "torch CSR": Peer(lambda: use(over_columns(product_with(coo, as_csr)))),
        "torch COO": Peer(lambda: use(over_columns(product_with(coo)))),
        "SciPy": library(lambda: use(by_scipy(coo))),
        "compiled": compiled(use(by_index_add(coo)), costly=True, devices=("cpu",)),
    }
    if batch > 1:
        peers["torch CSR, block-diagonal"] = Peer(
            lambda: use(over_blocks(product_with(block_diagonal(coo, batch), as_csr)))
        )
        peers["torch COO, block-diagonal"] = Peer(
            lambda: use(over_blocks(product_with(block_diagonal(coo, batch))))
        )
    return peers
