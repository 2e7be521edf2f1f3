"""The reader of the live stack."""

from lightning_precision_guard._utils import frames


class Caller:
    def call(self, function):
        return function()


class Outer(Caller):
    pass


def test_calling_object_finds_the_nearest_wanted_self():
    outer, inner = Outer(), Caller()

    def find(kind):
        return outer.call(lambda: inner.call(lambda: frames.calling_object(lambda value: isinstance(value, kind))))

    assert find(Caller) is inner
    assert find(Outer) is outer
    assert find(type(None)) is None


def test_a_search_starts_at_the_function_that_asks():
    own = frames.calling_frame(0)
    assert own.f_code is test_a_search_starts_at_the_function_that_asks.__code__
    assert frames.live_frames()[:2] == [own, frames.calling_frame()]
    assert frames.nearest_frame(lambda frame: True) is own
    assert frames.nearest_frame_outside(("torch.",)) is own
    assert frames.nearest_frame_outside((__name__,)) is own.f_back
