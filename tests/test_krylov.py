"""The loop on plain operators, and its stopping rules on made-up histories."""

import numpy as np
import pytest
from scipy.sparse.linalg import aslinearoperator

from gpucg import Discrepancy, KernelCGRegressor, KernelOperator, kernel_cg
from gpucg.krylov.stopping import Converged, FixedSteps, History, Threshold, cross_validated, settled, still_improving
from tests.reference import gram, paper_iterate, problem, relative


@pytest.mark.parametrize("method", ["cg", "pls"])
@pytest.mark.parametrize("kind", ["array", "scipy", "lazy"])
def test_kernel_cg_is_the_arg_min_on_any_operator(method, kind):
    X, y, *_ = problem(30)
    dense = gram("gaussian", X)
    K = {"array": dense, "scipy": aslinearoperator(dense), "lazy": KernelOperator(X)}[kind]
    coefficients, history, reason = kernel_cg(K, y, stopping=5, method=method)
    dual, residual = paper_iterate(dense, y, 5, euclidean=method == "pls")
    assert relative(coefficients, dual) < 1e-9
    assert (history["residual"][5], history["step"], reason) == (pytest.approx(residual), 5, "steps")


def test_kernel_cg_stops_each_column_as_the_estimator_does():
    X, y, *_ = problem(400)
    Y, K, rule = np.c_[y, 0.01 * y, 0 * y], 3 * gram("gaussian", X), Discrepancy(s=0.5, D=1, M=0.005)
    result = kernel_cg(K, Y, stopping=rule)
    with pytest.warns(UserWarning, match="step 0"):
        model = KernelCGRegressor("precomputed", stopping=rule, standardize=False).fit(K, Y)
    assert result.history["step"].tolist() == model.n_iter_.tolist()
    assert relative(result.coefficients, model.dual_coef_) < 1e-9


def test_kernel_cg_solves_ridge_on_a_device(cupy):
    X, y, *_ = problem(80)
    K = gram("matern32", X)
    result = kernel_cg(cupy.asarray(K), cupy.asarray(y), stopping=1e-10, method="ridge", alpha=0.3)
    assert relative(result.coefficients.get(), np.linalg.solve(K + 0.3 * np.eye(80), y)) < 1e-8
    assert result.stop_reason == "tolerance"


@pytest.mark.parametrize(
    ("options", "message"),
    [
        ({"stopping": "auto"}, "stopping='auto' must be"),
        ({"stopping": Discrepancy()}, "needs s, D and M"),
        ({"stopping": 2, "alpha": 1.0}, "alpha=1.0"),
        ({"stopping": 2, "y": np.ones(3)}, "y has 3 rows"),
    ],
)
def test_kernel_cg_names_what_is_wrong(options, message):
    with pytest.raises(ValueError, match=message):
        kernel_cg(**{"K": np.eye(400), "y": np.ones(400)} | options)


def history(residual, error, fold_residual=None, alive=None):
    error = np.reshape(error, (len(residual), -1)).astype(float)
    runs = np.stack([residual, residual if fold_residual is None else fold_residual], axis=1).astype(float)
    residual = np.repeat(runs[:, :, None], error.shape[1], axis=2)
    fresh = np.arange(len(runs))[:, None, None] + np.zeros_like(residual) < (alive or len(runs))
    return History(residual, error, fresh)


def first_stop(rule, whole):
    for steps in range(1, len(whole.error) + 1):
        if (choice := rule(History(*(field[:steps] for field in whole)))).reason:
            return steps - 1, choice
    return None, choice


def test_the_threshold_takes_the_first_residual_at_or_below_it():
    seen, choice = first_stop(Threshold(2), history([8, 4, 2, 1], [0] * 4))
    assert (seen, choice.step, choice.reason) == (2, 2, "discrepancy")


def test_fixed_steps_do_not_count_steps_after_a_breakdown():
    assert FixedSteps(3)(history([8, 4, 4, 4], [0] * 4, alive=2)).step == 1


def test_cross_validation_waits_out_a_bump_and_transfers_the_folds_residual():
    error = [9, 5, 3, 4, 4, 4, 2, *[2.5] * 20]
    folds = 0.5 ** np.arange(len(error))
    seen, choice = first_stop(cross_validated, history(3 * folds, error, folds))
    assert (seen, choice.validated_step, choice.threshold, choice.step) == (15, 6, 0.5**6, 8)


def test_cross_validation_keeps_the_mean_when_nothing_beats_it():
    seen, choice = first_stop(cross_validated, history(0.9 ** np.arange(12), 1 + np.arange(12)))
    assert (seen, choice.step) == (7, 0)


@pytest.mark.parametrize(("rival", "ridge"), [(0.99, 0), (0.9, 1)])
def test_a_ridge_system_settles_on_a_plateau_and_changes_ridge_only_for_a_clear_gain(rival, ridge):
    error = np.outer([9, 2, 1, 1, 1, 1, 1], [1, rival])
    seen, choice = first_stop(settled, history(0.3 ** np.arange(7), error))
    assert (seen, choice.step, choice.ridge) == (4, 4, ridge)


def test_a_plateau_does_not_stop_a_system_that_is_far_from_solved():
    assert first_stop(settled, history(0.95 ** np.arange(12), np.ones(12)))[0] is None


def test_the_ridge_path_takes_the_largest_ridge_among_the_best():
    seen, choice = first_stop(Converged(1e-3), history(0.09 ** np.arange(6), np.tile([3, 1.0005, 1, 2], (6, 1))))
    assert (seen, choice.ridge, choice.reason) == (3, 1, "tolerance")


def test_a_trifle_is_no_improvement():
    assert still_improving(0.99 ** np.arange(50), patience=1)
    assert not still_improving(np.r_[5, 0.99999 ** np.arange(50)], patience=7)
