from contextlib import ExitStack

from lightning_precision_guard._utils.patching import override_method


def test_overrides_of_a_method_may_end_in_any_order():
    class Child(dict):
        pass

    first, second = ExitStack(), ExitStack()
    override_method(first, Child, "copy", lambda original: lambda self: "first")
    override_method(second, Child, "copy", lambda original: lambda self: "second")
    first.close()
    assert Child().copy() == "second"
    second.close()
    assert "copy" not in vars(Child)
