import subprocess
import sys
import textwrap
from contextlib import suppress

import pytest
import torch
from hypothesis import HealthCheck, given, settings
from hypothesis import strategies as st

from lightning_precision_guard import Policy, _flags, precision_policy, strict_fp32
from lightning_precision_guard._flags.override import FlagOverride

needs_tree = pytest.mark.skipif(not _flags.HAS_TREE, reason="needs the flag API of torch 2.9")
many = settings(max_examples=300, suppress_health_check=[HealthCheck.function_scoped_fixture])

NODES = [("generic", "all"), *((b, op) for b in ("cuda", "mkldnn") for op in ("all", "matmul", "conv", "rnn"))]
WRITES = [
    *((torch.set_float32_matmul_precision, word) for word in ("highest", "high", "medium")),
    *(
        (setattr, owner, "allow_tf32", on)
        for owner in (torch.backends.cuda.matmul, torch.backends.cudnn)
        for on in (False, True)
    ),
    *(
        (torch._C._set_fp32_precision_setter, *node, value)
        for node in (NODES if _flags.HAS_TREE else ())
        for value in ("none", "ieee", "tf32", *(() if node[0] == "cuda" else ("bf16",)))
    ),
]
# The word, cuBLAS's switch and cuDNN's switch.
LEGACY = {"fp32": ("highest", False, False), "tf32": ("high", True, True), "medium": ("medium", True, True)}
KERNELS = {
    "fp32": ("ieee",) * 6,
    "tf32": ("tf32", "tf32", "tf32", "tf32" if _flags.HAS_TREE else "ieee", "ieee", "ieee"),
    "medium": ("tf32", "tf32", "tf32", "bf16", "ieee", "ieee"),
}
writes = st.sampled_from(WRITES)
starting_states = st.lists(writes, max_size=6)


def legacy_getters():
    return torch.get_float32_matmul_precision(), torch.backends.cuda.matmul.allow_tf32, torch.backends.cudnn.allow_tf32


def visible():
    """All that torch shows of its flags, read without the package. A getter that raises counts too."""
    values = [torch._C._get_fp32_precision_getter(*node) for node in NODES] if _flags.HAS_TREE else []
    for getter in ("_get_float32_matmul_precision", "_get_cublas_allow_tf32", "_get_cudnn_allow_tf32"):
        try:
            values.append(getattr(torch._C, getter)())
        except RuntimeError:
            values.append("raises")
    return values


def perform(calls):
    for function, *arguments in calls:
        function(*arguments)


def run_python(code):
    result = subprocess.run([sys.executable, "-c", textwrap.dedent(code)], capture_output=True, text=True)
    assert result.returncode == 0, result.stderr
    return result.stdout.split()


@many
@given(starting_states, st.sampled_from(sorted(LEGACY)))
def test_a_policy_is_reached_from_any_state_and_the_legacy_getters_work(start, policy):
    with precision_policy("inherit"):
        perform(start)
        before = visible()
        with precision_policy(policy):
            assert legacy_getters() == LEGACY[policy]
            assert _flags.read() == KERNELS[policy]
        assert visible() == before


@many
@given(starting_states, starting_states, st.sampled_from(sorted(LEGACY)))
def test_later_writes_act_as_if_there_had_been_no_policy(start, later, policy):
    """Only this shows what a node stores, and not merely what it inherits."""
    outcomes = []
    for interlude in (False, True):
        with precision_policy("fp32"):
            perform(start)
            if interlude:
                with precision_policy(policy):
                    perform(later[::-1])
            perform(later)
            outcomes.append(visible())
    assert outcomes[0] == outcomes[1]


@many
@given(starting_states, st.sampled_from(["tf32", "fp32"]))
def test_half_a_policy_leaves_the_other_half_alone(start, word):
    value = "tf32" if word == "tf32" else "ieee"
    with precision_policy("inherit"):
        perform(start)
        before = _flags.read()
        with precision_policy(Policy(matmul=word)):
            assert _flags.read()[:3] == (value, before.conv, before.rnn)
        with precision_policy(Policy(conv=word)):
            assert _flags.read()[:4] == (before.matmul, value, value, before.cpu_matmul)


@needs_tree
@many
@given(starting_states, st.sampled_from(["fp32", Policy(conv="fp32"), Policy("tf32", "fp32")]))
def test_strict_convolutions_reach_the_node_that_inductor_reads(start, policy):
    with precision_policy("inherit"):
        perform(start)
        with precision_policy(policy):
            assert torch.backends.cudnn.fp32_precision != "tf32"


class Interrupt(BaseException):
    pass


scopes = st.sampled_from(["strict", "decorated", "fp32", "tf32", "medium", "inherit", Policy(conv="fp32")])
programs = st.recursive(
    st.lists(writes | st.just("raise"), max_size=3),
    lambda bodies: st.lists(
        writes | st.fixed_dictionaries({"scope": scopes, "body": bodies, "catches": st.booleans()})
    ),
    max_leaves=12,
)


def execute(program):
    for statement in program:
        if statement == "raise":
            raise Interrupt
        if isinstance(statement, dict):
            execute_scope(**statement)
        else:
            perform([statement])


def execute_scope(scope, body, catches):
    def inside():
        if scope in ("strict", "decorated", "fp32"):
            assert legacy_getters() == LEGACY["fp32"]
        execute(body)

    before = visible(), _flags.snapshot()
    try:
        with suppress(*[Interrupt] * catches):
            if scope == "decorated":
                strict_fp32(inside)()
            else:
                with strict_fp32() if scope == "strict" else precision_policy(scope):
                    inside()
    finally:
        assert (visible(), _flags.snapshot()) == before


@many
@given(programs)
def test_any_nesting_of_writes_regions_policies_and_exceptions_restores_the_flags(program):
    execute_scope("inherit", program, catches=True)


@given(starting_states, st.permutations(range(3)))
def test_holds_may_end_in_any_order(start, order):
    policies = [Policy("tf32", "tf32"), Policy("medium", "tf32"), Policy("fp32", "fp32")]
    with precision_policy("inherit"):
        perform(start)
        before, holds, open_ones = visible(), [FlagOverride(policy) for policy in policies], {0, 1, 2}
        for index in order:
            assert _flags.read().policy == policies[max(open_ones)]
            holds[index].release()
            open_ones.remove(index)
        assert visible() == before


@pytest.mark.parametrize(("alias", "policy"), [("high", "tf32"), ("highest", "fp32"), (" TF32", "tf32")])
def test_torchs_words_name_policies_too(alias, policy):
    with precision_policy(alias):
        assert legacy_getters() == LEGACY[policy]


def test_a_policy_decorates_a_function_that_is_called_twice():
    read = precision_policy("medium")(legacy_getters)
    assert read() == read() == LEGACY["medium"]


def test_a_bad_policy_fails_before_the_block_is_entered():
    with pytest.raises(ValueError, match=r"policy='tf23' is not valid.*Did you mean 'tf32'"):
        precision_policy("tf23")


def test_the_package_changes_no_flag_until_used_and_regions_need_no_lightning():
    printed = run_python("""
        import sys, torch
        def state():
            return torch.get_float32_matmul_precision(), torch.backends.cudnn.allow_tf32, torch.get_rng_state().tolist()
        before, setter = state(), torch._C._set_float32_matmul_precision
        from lightning_precision_guard import precision_policy, strict_fp32
        marked, unused = strict_fp32(torch.mm), precision_policy("medium")
        print(state() == before)
        with precision_policy("tf32"):
            x = torch.ones(2, 2, requires_grad=True)
            marked(x, x).sum().backward()
        print(not any("lightning" in name.split(".")[0].split("_") and "guard" not in name for name in sys.modules))
        from lightning_precision_guard import PrecisionGuard, PrecisionGuardPlugin
        guards = PrecisionGuard("medium", emulate=True), PrecisionGuardPlugin("fp32")
        print(state() == before, torch._C._set_float32_matmul_precision is setter)
    """)
    assert printed == ["True"] * 4


@needs_tree
def test_cudnns_factory_values_come_back_under_a_parent():
    printed = run_python("""
        import torch
        from lightning_precision_guard import precision_policy
        torch.backends.fp32_precision = "ieee"
        before = torch.backends.cudnn.conv.fp32_precision
        with precision_policy("tf32"):
            print(torch.backends.cudnn.conv.fp32_precision, torch.backends.cudnn.allow_tf32)
        print(torch.backends.cudnn.conv.fp32_precision == before)
    """)
    assert printed == ["tf32", "True", "True"]
