import os
from dataclasses import replace
from pathlib import Path

import pytest
import torch

from lightning_precision_guard import emulate_tf32, precision_policy, precision_state
from lightning_precision_guard._tools import demo
from lightning_precision_guard._tools.demo import demo_model
from lightning_precision_guard._tools.main import _parser

emulated = pytest.mark.skipif(precision_state().has_tf32, reason="the demo uses this GPU and not the emulator")


def command(*words):
    args = _parser().parse_args(["demo", *words])
    return args.run(args)


@emulated
def test_the_demo_warns_is_cured_by_a_mark_and_heals_itself(capsys):
    rng = torch.get_rng_state()
    assert command("--plot", "demo.png") == 0
    out = capsys.readouterr().out
    assert "emulates it" in out
    harmed, rest = out.split("\nTF32, left on: ")[1].split("\nThe default: PrecisionGuard()\n")
    default, rest = rest.split("\nTF32, marked: ")
    assert "off from here on" in default
    assert "report:" not in out
    marked, healed = rest.split("\nTF32, self-healing: ")
    assert "differs from FP32" in harmed
    assert ", in to_map\n" in harmed
    assert "No warning in" in marked
    assert "pinned to_map" in healed
    assert os.listdir() == ["demo.png"]
    assert Path("demo.png").read_bytes().startswith(b"\x89PNG")
    assert torch.equal(torch.get_rng_state(), rng)


@emulated
def test_the_demo_fails_when_tf32_does_no_harm(monkeypatch, capsys):
    monkeypatch.setattr(demo_model, "_EAST", 0.0)
    monkeypatch.setattr(demo_model, "_NORTH", 0.0)
    monkeypatch.setattr(demo, "_STEPS", 20)
    assert command() == 1
    assert "Unexpected: TF32 did no harm." in capsys.readouterr().out
    assert os.listdir() == []


@pytest.mark.parametrize(("least_size", "padding"), [(3, 0), (16, 16), (100, 128), (1000, None)])
def test_the_pose_is_padded_until_the_device_uses_tf32(monkeypatch, least_size, padding):
    def to_map(points, pose):
        with emulate_tf32("inherit") if pose.shape[1] >= least_size else precision_policy("fp32"):
            return demo_model.to_map(points, pose)

    monkeypatch.setattr(demo, "to_map", to_map)
    assert demo.padding_for_tf32(torch.device("cpu")) == padding


def test_the_story_holds_with_the_largest_padding():
    outcomes = [demo.train(setup, torch.device("cpu"), 150, emulate=True, padding=128) for setup in demo.SETUPS]
    assert demo.find_surprises(*outcomes) == []


@emulated
def test_the_demo_emulates_where_a_gpu_leaves_its_tf32_unused(monkeypatch, capsys):
    monkeypatch.setattr(demo, "precision_state", lambda: replace(precision_state("cpu"), has_tf32=True))
    monkeypatch.setattr(demo, "padding_for_tf32", lambda device: None)
    monkeypatch.setattr(demo, "_STEPS", 150)
    assert command() == 0
    assert "did not use its TF32" in capsys.readouterr().out


@pytest.mark.parametrize(
    ("path", "error", "message"),
    [
        ("demo.pdf", ValueError, r"end in '\.png'"),
        ("absent/demo.png", FileNotFoundError, "no folder 'absent'"),
    ],
)
def test_a_plot_that_cannot_be_made_is_refused_before_training(capsys, path, error, message):
    with pytest.raises(error, match=message):
        command("--plot", path)
    assert capsys.readouterr().out == ""
