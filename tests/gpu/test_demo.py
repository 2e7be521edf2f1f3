import pytest

from lightning_precision_guard._tools.main import main

pytestmark = [pytest.mark.gpu, pytest.mark.filterwarnings("error:RNN module weights")]


def test_the_demo_uses_real_tf32_on_a_gpu(capsys):
    assert main(["demo"]) == 0
    assert "uses the real thing" in capsys.readouterr().out
