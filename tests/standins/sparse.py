"""A stand-in for `cupyx.scipy.sparse`, whose matrices hold device arrays and refuse to mix with SciPy's."""

from types import SimpleNamespace

import scipy.sparse

from tests.standins import arrays

METHODS = {"astype", "copy", "eliminate_zeros", "sum_duplicates", "toarray", "tocsr"}
FACTS = {"dtype", "ndim", "nnz", "shape", "has_canonical_format"}


class csr_matrix:
    def __init__(self, source, shape=None):
        """Like CuPy's, this takes a SciPy matrix, but only device arrays."""
        self.matrix = scipy.sparse.csr_matrix(_unwrap(source, host_allowed=True), shape, copy=not shape)

    def get(self):
        arrays.transfers.append(self.matrix.nnz)
        return self.matrix.copy()

    def __getattr__(self, name):
        if name in METHODS:
            return lambda *arguments: _wrap(getattr(self.matrix, name)(*arguments))
        if name in FACTS or name in ("indices", "indptr", "T"):
            return _wrap(getattr(self.matrix, name))
        raise AttributeError(name)

    @property
    def device(self):
        return self.data.device

    @property
    def data(self):
        return arrays.wrap(self.matrix.data)

    @data.setter
    def data(self, values):
        self.matrix.data = arrays.unwrap(values)

    def __getitem__(self, index):
        return _wrap(self.matrix[arrays.unwrap(index)])

    def __matmul__(self, other):
        return _wrap(self.matrix @ _unwrap(other))


def _wrap(value):
    return csr_matrix(value) if scipy.sparse.issparse(value) else arrays.wrap(value)


def _unwrap(value, host_allowed=False):
    if scipy.sparse.issparse(value) and not host_allowed:
        raise TypeError("a SciPy matrix was mixed with device arrays")
    return value.matrix if isinstance(value, csr_matrix) else arrays.unwrap(value)


module = SimpleNamespace(csr_matrix=csr_matrix, issparse=lambda value: isinstance(value, csr_matrix))
