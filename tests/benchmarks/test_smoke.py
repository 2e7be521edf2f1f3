import pytest

from tests.benchmarks.__main__ import main


def test_a_benchmark_prints_its_ratios(capsys):
    main(["between_checks", "--effort", "0"])
    assert capsys.readouterr().out.count("x |") == 2


def test_the_gpu_table_is_refused_on_a_cpu(capsys):
    with pytest.raises(SystemExit):
        main(["gpu"])
    assert "needs --device cuda" in capsys.readouterr().err
