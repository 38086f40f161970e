"""Stock PyKeOps and GPyTorch, on torch tensors that are already on the device."""

from collections.abc import Callable
from functools import partial
from importlib.util import find_spec
from typing import Any

from bench.common import Split
from gpucg_kernels.arrays import Array


def installed(*names: str) -> bool:
    return all(map(find_spec, ("torch", *names)))


def tensor(array: Array) -> Any:
    import pykeops
    import torch

    if not torch.cuda.is_available():
        return torch.asarray(array, dtype=torch.float32)
    assert pykeops.config.gpu_available, "PyKeOps has fallen back to the CPU"
    return torch.asarray(array, dtype=torch.float32, device="cuda")


def keops_products(X: Array, v: Array, lengthscale: float) -> dict[str, Callable[[], Array]]:
    """Three formulas for the Gaussian product. The last is the fastest, although it overflows far from the origin."""
    from pykeops.torch import Genred

    x, v, d = tensor(X / lengthscale), tensor(v[:, None]), X.shape[1]
    half = -(x * x).sum(dim=1, keepdim=True) / 2
    aliases = [f"x=Vi({d})", f"z=Vj({d})", "v=Vj(1)"]

    def run(formula: str, more: list[str], arguments: tuple[Any, ...], factor: Any = 1) -> Array:
        return (factor * Genred(formula, aliases + more, axis=1)(*arguments)).cpu().numpy()[:, 0]

    return {
        "differences": partial(run, "Exp(-SqDist(x,z))*v", [], (x * 0.5**0.5, x * 0.5**0.5, v)),
        "dot": partial(run, "Exp((x|z)+a+b)*v", ["a=Vi(1)", "b=Vj(1)"], (x, x, v, half, half)),
        "factored": partial(run, "Exp(x|z)*v", [], (x, x, v * half.exp()), half.exp()),
    }


def keops_solve(split: Split, lengthscale: float, alpha: float) -> Array:
    """Gaussian kernel ridge by KeOps' own conjugate gradient."""
    from pykeops.torch import LazyTensor

    x, test, mean = tensor(split.X / lengthscale), tensor(split.X_test / lengthscale), float(split.y.mean())

    def kernel(rows: Any) -> Any:
        return (-LazyTensor(rows[:, None]).sqdist(LazyTensor(x[None])) / 2).exp()

    dual = kernel(x).solve(tensor(split.y[:, None] - mean), alpha=alpha, eps=1e-3)
    return (kernel(test) @ dual).cpu().numpy()[:, 0] + mean


def gpytorch_fit(split: Split, steps: int) -> Array:
    """An exact GP: per-feature length scales learned on 2,000 rows, then the mean from all rows through KeOps."""
    import gpytorch
    import torch

    class Process(gpytorch.models.ExactGP):  # type: ignore[misc]
        def __init__(self, x: Any, y: Any, kernels: Any) -> None:
            super().__init__(x, y, gpytorch.likelihoods.GaussianLikelihood())
            self.kernel = gpytorch.kernels.ScaleKernel(kernels.MaternKernel(1.5, ard_num_dims=x.shape[1]))

        def forward(self, x: Any) -> Any:
            return gpytorch.distributions.MultivariateNormal(0 * x[:, 0], self.kernel(x))

    mean, spread = float(split.y.mean()), float(split.y.std())
    x, y = tensor(split.X), tensor((split.y - mean) / spread)
    small = Process(x[:2000], y[:2000], gpytorch.kernels).to(x.device)
    likelihood, optimiser = (
        gpytorch.mlls.ExactMarginalLogLikelihood(small.likelihood, small),
        torch.optim.Adam(small.parameters(), 0.1),
    )
    with gpytorch.settings.max_cholesky_size(2000):
        for _ in range(steps):
            optimiser.zero_grad()
            (-likelihood(small(x[:2000]), y[:2000])).backward()
            optimiser.step()
    full = Process(x, y, gpytorch.kernels.keops).to(x.device)
    full.load_state_dict(small.state_dict())
    with torch.no_grad(), gpytorch.settings.skip_posterior_variances(), gpytorch.settings.max_preconditioner_size(100):
        return full.eval()(tensor(split.X_test)).mean.cpu().numpy() * spread + mean
