import pytest

from lightning_precision_guard import Culprit
from lightning_precision_guard._report.summary import suggested_fix

OWN = Culprit("f", "model.py", 1, target="model.f")
LOCAL = Culprit("g", "model.py", 9)
INSTALLED = Culprit("h", "/site-packages/lib.py", 1, target="lib.h")
MODULE = Culprit("head", "model.py", 1, "module", "head")


@pytest.mark.parametrize(
    ("culprits", "code", "config"),
    [
        ([OWN], 'decorate it with @strict_fp32, or pass strict_functions=["model.f"]', 'strict_functions: ["model.f"]'),
        ([INSTALLED], 'pass strict_functions=["lib.h"]', 'strict_functions: ["lib.h"]'),
        ([LOCAL], "decorate g with @strict_fp32", ""),
        (
            [LOCAL, MODULE],
            'decorate g with @strict_fp32, and pass strict_modules=["mine", "head"]',
            'strict_modules: ["mine", "head"]',
        ),
    ],
)
def test_the_fix_suits_the_culprits_and_keeps_the_users_entries(culprits, code, config):
    assert suggested_fix(culprits, {"strict_modules": ("mine",)}) == code + (
        config and f"\n  in a config file: {config}"
    )


def test_a_state_prints_one_line_for_each_part(report):
    assert str(report.state).splitlines() == [
        "device: cpu (x86_64 CPU), no TF32 hardware",
        "torch: 2.13.0+cpu",
        "policy: tf32",
        "flags: matmul=tf32, conv=tf32, rnn=tf32, cpu_matmul=tf32, cpu_conv=ieee, cpu_rnn=ieee",
        "environment: TORCH_ALLOW_TF32_CUBLAS_OVERRIDE=1",
        "probe: TF32 measured in matmul and conv",
    ]
