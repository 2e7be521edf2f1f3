"""The settings that ``precision-guard run`` gives a guard."""

import multiprocessing

import torch
from torch import nn

from lightning_precision_guard import LoopGuard
from lightning_precision_guard._adapters.launch import LAUNCH_VARIABLE, Launch


def test_each_process_forked_from_an_open_guard_reports_in_a_file_of_its_own(tmp_path, monkeypatch):
    launch = Launch(str(tmp_path))
    monkeypatch.setenv(LAUNCH_VARIABLE, launch.environment[LAUNCH_VARIABLE])
    model = nn.Linear(2, 1).requires_grad_(False)

    def call_model():
        torch.set_num_threads(1)  # The threads of OpenMP do not survive a fork.
        model(torch.ones(2))

    with LoopGuard(model, shadow=False):
        for _ in range(2):
            child = multiprocessing.get_context("fork").Process(target=call_model)
            child.start()
            child.join()
    assert len(launch.results()) == 2
