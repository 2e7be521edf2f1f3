import inspect
import pickle
import sys
from contextlib import ExitStack, contextmanager
from importlib import import_module

import pytest
import torch

from lightning_precision_guard import PrecisionGuard, emulate_tf32
from lightning_precision_guard._strict.functions import mark_function, resolve
from tests.helpers import FragileFunction, Healthy, fit, variance_by_moments
from tests.strict.tools import derivatives, matrices, same

LIBRARY = """
import functools
import torch
from torch import cdist, mm
from torch.nn.functional import linear

def variadic(x, /, *rest, key=None, **more):
    return x, rest, key, more

def plain(x, scale=2, *, shift=1):
    return x @ x * scale + shift

def make(scale):
    def closure(x):
        return x @ x * scale
    return closure

closure, anonymous, bound = make(3), lambda x: x @ x, functools.partial(plain, scale=3)

def logged(function):
    @functools.wraps(function)
    def wrapper(*args):
        return function(*args)
    return wrapper

@logged
def decorated(x):
    return x @ x

def recursive(x, depth=2):
    return recursive(x @ x, depth - 1) if depth else x

def stream(x):
    yield x

class Base(torch.nn.Module):
    def forward(self, x):
        return x @ x

class Scorer(Base):
    def forward(self, x):
        return super().forward(x) @ x

    def method(self, x):
        return x @ x

    @staticmethod
    def static(x):
        return x @ x

    @classmethod
    def of_class(cls, x):
        return x @ x

class Product(torch.autograd.Function):
    @staticmethod
    def forward(ctx, x):
        ctx.save_for_backward(x)
        return x @ x

    @staticmethod
    def backward(ctx, gradient):
        (x,) = ctx.saved_tensors
        return gradient @ x.T + x.T @ gradient

scorer, number = Scorer(), 3
"""


@pytest.fixture
def library(tmp_path, monkeypatch):
    (tmp_path / "scoring.py").write_text(LIBRARY)
    monkeypatch.syspath_prepend(tmp_path)
    yield import_module("scoring")
    del sys.modules["scoring"]


@contextmanager
def marked(path):
    with ExitStack() as undo:
        mark_function(resolve(path), undo)
        yield


def assert_marks(path, call, size=16):
    inputs = matrices(1, size)
    exact = derivatives(call(*inputs), inputs)
    with emulate_tf32():
        with marked(path):
            assert same(derivatives(call(*inputs), inputs), exact)
        assert not same(derivatives(call(*inputs), inputs), exact)


@pytest.mark.parametrize(
    ("path", "taken_before"),
    [
        *((name, name) for name in ("plain", "closure", "anonymous", "decorated", "recursive", "bound", "scorer")),
        *((f"Scorer.{name}", f"scorer.{name}") for name in ("method", "static", "of_class", "forward")),
        ("Scorer", "scorer"),
        ("Product", "Product.apply"),
        ("Product.apply", "Product.apply"),
    ],
)
def test_a_function_is_marked_under_names_that_were_taken_earlier(path, taken_before, library):
    assert_marks(f"scoring.{path}", eval(taken_before, vars(library)))


@pytest.mark.parametrize(
    ("path", "source"),
    [
        ("torch.mm", "mm(x, x)"),
        ("torch.matmul", "torch.matmul(x, x)"),
        ("torch.cdist", "cdist(x, x + 1)"),
        ("torch.einsum", "torch.einsum('ij,jk', x, x)"),
        ("torch.nn.functional.linear", "linear(x, x)"),
        ("torch.linalg.multi_dot", "torch.linalg.multi_dot([x, x, x])"),
    ],
)
def test_torchs_own_functions_can_be_marked(path, source, library):
    assert_marks(path, eval(f"lambda x: {source}", vars(library)), size=32)


def test_a_marked_eigensolver_takes_what_autocast_made():
    (x,), original = matrices(1), torch.linalg.eigh
    with torch.autocast("cpu"), marked("torch.linalg.eigh"):
        covariance = x.T @ x
        values = torch.linalg.eigh(covariance).eigenvalues
    assert same([values], [original(covariance.float()).eigenvalues])
    assert torch.linalg.eigh is original


def test_a_name_imported_while_a_builtin_is_marked_is_given_back(tmp_path, monkeypatch):
    (tmp_path / "late.py").write_text("from torch import mm")
    monkeypatch.syspath_prepend(tmp_path)
    with marked("torch.mm"):
        import_module("late")
    assert sys.modules.pop("late").mm is torch.mm


def test_a_marked_function_looks_and_pickles_as_before(library):
    signature, code, attributes = inspect.signature(library.plain), library.plain.__code__, dict(vars(library.plain))
    with marked("scoring:plain"), marked("scoring.plain"):
        assert inspect.signature(library.plain) == signature
        assert pickle.loads(pickle.dumps(library.plain)) is library.plain
        assert library.plain(torch.eye(1), shift=5).item() == 7
    assert (library.plain.__code__, vars(library.plain)) == (code, attributes)


def test_every_kind_of_parameter_is_passed_on(library):
    with marked("scoring.variadic"):
        assert library.variadic(1, 2, 3, key=4, x=5) == (1, (2, 3), 4, {"x": 5})


def test_marking_the_culprit_ends_the_warning_and_is_undone():
    code = variance_by_moments.__code__
    assert fit(FragileFunction(), PrecisionGuard(emulate=True))
    assert not fit(
        FragileFunction(), PrecisionGuard(emulate=True, strict_functions="tests.helpers.variance_by_moments")
    )
    assert variance_by_moments.__code__ is code


@pytest.mark.parametrize(
    ("path", "message"),
    [
        ("plain", "is not a dotted path"),
        ("scorring.plain", "there is no module 'scorring'"),
        ("scoring.plane", "'scoring' has no 'plane'. The nearest names are 'plain'"),
        ("scoring.Scorer.methd", "'scoring.Scorer' has no 'methd'"),
        ("scoring.number", "cannot be marked"),
        ("scoring.stream", "runs after the call returns"),
        ("torchmetrics.MeanMetric", "Name 'torchmetrics.MeanMetric.update' and"),
        ("torch.Tensor.mm", "is a built-in method"),
    ],
)
def test_a_wrong_path_fails_before_training(path, message, library):
    model = Healthy()
    with pytest.raises(ValueError, match=message):
        fit(model, PrecisionGuard(strict_functions=path))
    assert same(model.parameters(), Healthy().parameters())
