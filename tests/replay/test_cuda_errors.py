"""A CUDA error may have ended the context. No replay follows one, and nobody is told that training is safe."""

import pytest

from lightning_precision_guard import PrecisionGuard, audit, in_shadow
from lightning_precision_guard._replay.sandbox import Sandbox
from tests.helpers import FragileFunction, Healthy, batch, fit

pytestmark = pytest.mark.usefixtures("no_collection")

ASSERT = "CUDA error: device-side assert triggered"


def wrapped():
    error = ValueError("the forward pass failed")
    error.__cause__ = RuntimeError(ASSERT)
    return error


ERRORS = {
    "assert": lambda: RuntimeError(ASSERT),
    "by its type": lambda: type("AcceleratorError", (RuntimeError,), {})("unspecified launch failure"),
    "Triton's": lambda: RuntimeError("Triton Error [CUDA]: an illegal memory access was encountered"),
    "wrapped": wrapped,
}


@pytest.fixture
def count_replays(monkeypatch):
    """Returns a function that tells how many replays have started. A step's own count would be put back."""
    started = []
    set_up = Sandbox._set_up

    def counting(*args):
        started.append(None)
        set_up(*args)

    monkeypatch.setattr(Sandbox, "_set_up", counting)
    return lambda: len(started)


def failing(base, make_error, fails_now):
    class Failing(base):
        def training_step(self, batch, batch_idx):
            if fails_now():
                raise make_error()
            return super().training_step(batch, batch_idx)

    return Failing()


def assert_skipped_without_a_promise(told):
    assert "a check was skipped" in str(told[0])
    assert not any("not affected" in str(warning) for warning in told)


@pytest.mark.parametrize("precision", ["32-true", "bf16-mixed"])
@pytest.mark.parametrize("replay", [1, 2])
@pytest.mark.parametrize("error", ERRORS)
def test_a_check_ends_at_a_cuda_error(count_replays, error, replay, precision):
    model = failing(Healthy, ERRORS[error], lambda: in_shadow() and count_replays() == replay)
    guard = PrecisionGuard("tf32", emulate=True, on_divergence="pin")
    assert_skipped_without_a_promise(fit(model, guard, max_steps=1, precision=precision))
    assert (count_replays(), guard.report.diverged) == (replay, False)


@pytest.mark.parametrize("replay", [3, 5, 7, 9])
def test_the_tests_for_noise_and_the_search_end_at_a_cuda_error(count_replays, replay):
    model = failing(FragileFunction, ERRORS["assert"], lambda: in_shadow() and count_replays() == replay)
    guard = PrecisionGuard("tf32", emulate=True, on_divergence="pin")
    assert_skipped_without_a_promise(fit(model, guard, max_steps=1))
    assert count_replays() == replay


def test_the_real_steps_cuda_error_is_not_replayed(count_replays):
    model = failing(Healthy, ERRORS["assert"], lambda: not in_shadow())
    with pytest.raises(RuntimeError, match=ASSERT):
        fit(model, PrecisionGuard("tf32", emulate=True, on_divergence="pin"))
    assert count_replays() == 2  # Those of the check before it.


def test_cudas_own_words_for_a_lack_of_memory_are_no_such_error(count_replays):
    error = RuntimeError(
        "CUDA error: out of memory. Compile with `TORCH_USE_CUDA_DSA` to enable device-side assertions"
    )
    model = failing(Healthy, lambda: error, lambda: in_shadow() and count_replays() == 1)
    guard = PrecisionGuard("tf32", emulate=True, on_divergence="warn")
    assert fit(model, guard, max_steps=1) == []
    assert [check.batch_share for check in guard.report.checks] == [0.5]


def test_an_audit_raises_it_at_once(count_replays):
    def call(x):
        raise RuntimeError(ASSERT)

    with pytest.raises(RuntimeError, match=ASSERT):
        audit(call, batch()[0])
    assert count_replays() == 1
