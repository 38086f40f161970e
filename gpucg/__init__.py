"""Kernel conjugate gradient regression on GPUs and CPUs, regularised by early stopping."""

from importlib import import_module
from typing import TYPE_CHECKING, Any

if TYPE_CHECKING:
    from gpucg.backends.devices import BackendError as BackendError
    from gpucg.backends.devices import BackendWarning as BackendWarning
    from gpucg.data.outliers import OutlierWarning as OutlierWarning
    from gpucg.estimators.classifier import KernelCGClassifier as KernelCGClassifier
    from gpucg.estimators.plots import plot_convergence as plot_convergence
    from gpucg.estimators.regressor import KernelCGRegressor as KernelCGRegressor
    from gpucg.estimators.storage import load as load
    from gpucg.fitting.dimension import effective_dimension as effective_dimension
    from gpucg.krylov.discrepancy import Discrepancy as Discrepancy
    from gpucg.krylov.kernel_cg import kernel_cg as kernel_cg
    from gpucg.operators.kernel import KernelOperator as KernelOperator

__version__ = "0.2.0"

# Imported on first use, so that the command line starts at once.
_HOMES = {
    "BackendError": "backends.devices",
    "BackendWarning": "backends.devices",
    "Discrepancy": "krylov.discrepancy",
    "KernelCGClassifier": "estimators.classifier",
    "KernelCGRegressor": "estimators.regressor",
    "KernelOperator": "operators.kernel",
    "OutlierWarning": "data.outliers",
    "effective_dimension": "fitting.dimension",
    "kernel_cg": "krylov.kernel_cg",
    "load": "estimators.storage",
    "plot_convergence": "estimators.plots",
}
__all__ = list(_HOMES)


def __getattr__(name: str) -> Any:
    if name not in _HOMES:
        raise AttributeError(f"module 'gpucg' has no attribute {name!r}")
    return getattr(import_module(f"gpucg.{_HOMES[name]}"), name)


def __dir__() -> list[str]:
    return __all__
