"""A replay leaves files, processes and logs alone. It discards a write where it can go on, and is skipped otherwise."""

import csv
import json
import logging
import multiprocessing
import os
import queue
import shutil
import socket
import sqlite3
import subprocess
import sys
import tarfile
import tempfile
import threading
from concurrent.futures import ThreadPoolExecutor
from contextlib import ExitStack, suppress
from os import mkdir
from pathlib import Path

import numpy as np
import pytest
import torch
from lightning.pytorch.loggers import CSVLogger
from PIL import Image

from lightning_precision_guard import PrecisionGuard
from lightning_precision_guard._replay.snapshots import Items
from tests.helpers import Healthy, fit
from tests.replay.harness import frozen

CASES = {}


def case(skips=None, set_up=lambda undo: None):
    def add(function):
        CASES[function.__name__] = function, set_up, skips

    return add


@case()
def makes_a_folder_and_saves_predictions(_, index):
    os.makedirs(f"samples/{index}")
    assert os.path.isdir(f"samples/{index}")
    np.savez(f"samples/{index}/x.npz", np.ones(2))
    torch.save(torch.ones(2), f"samples/{index}/x.pt")
    assert torch.load(f"samples/{index}/x.pt").sum() == 2


@case()
def appends_to_a_file(_, index):
    with open("rows.json", "a") as file:
        json.dump(index, file)


@case()
def replaces_copies_and_removes(_, index):
    with open("draft", "x") as file:
        file.write(str(index))
    os.replace("draft", "latest")
    shutil.copy("latest", f"copy {index}")
    if index:
        os.remove(f"copy {index - 1}")


@case()
def clears_a_folder_and_reads_back_what_it_wrote(_, index):
    shutil.rmtree("out", ignore_errors=True)
    os.mkdir("out")
    with tempfile.NamedTemporaryFile("w", dir="out", delete=False) as file:
        file.write("x")
    os.replace(file.name, "out/latest")
    with open("history", "a") as file:
        file.write("x")
    assert (os.listdir("out"), os.stat("history").st_size) == (["latest"], index + 1)


@case()
def saves_an_image(_, index):
    Image.new("L", (4, 4)).save(f"{index}.png")


@case(set_up=lambda undo: torch.optim.lr_scheduler.StepLR(torch.optim.SGD([torch.ones(1)]), 1))
def pickles_a_scheduler(scheduler, index):
    torch.save(scheduler.state_dict(), "scheduler.pt")


@case(set_up=lambda undo: undo.callback(lambda: logging.getLogger("late").handlers.pop().close()))
def opens_its_log_at_the_first_step(_, index):
    if not (logger := logging.getLogger("late")).handlers:
        logger.addHandler(logging.FileHandler("kept"))
    logger.warning("step %d", index)


@case(set_up=lambda undo: (undo.callback(torch.nn.modules.module._global_forward_hooks.clear), [])[1])
def registers_a_global_hook_once(handles, index):
    if not handles:
        handles.append(torch.nn.modules.module.register_module_forward_hook(lambda module, args, output: output / 2))


@case(set_up=lambda undo: threading.Semaphore(4))
def counts_down_a_semaphore(semaphore, index):
    assert semaphore.acquire(blocking=False)


@case("repeats an optimizer's step", set_up=lambda undo: torch.optim.SGD([torch.ones((), requires_grad=True)], 0.25))
def optimizes_until_it_converges(optimizer, index):
    while (loss := optimizer.param_groups[0]["params"][0] ** 2) > 0.1:
        loss.backward()
        optimizer.step()


@case(set_up=lambda undo: undo.enter_context(open("kept", "w")))  # noqa: SIM115
def writes_to_an_open_file(file, index):
    print(index, file=file, flush=True)


@case(set_up=lambda undo: csv.writer(undo.enter_context(open("kept", "w"))))  # noqa: SIM115
def writes_rows(writer, index):
    writer.writerow([index])


@case(set_up=lambda undo: os.open("kept", os.O_WRONLY | os.O_CREAT))
def writes_to_a_descriptor(descriptor, index):
    os.write(descriptor, b"row")


def logger_with_file(undo):
    logger, handler = logging.getLogger("a user's"), logging.FileHandler("kept")
    logger.addHandler(handler)
    undo.callback(handler.close)
    undo.callback(logger.removeHandler, handler)
    return logger


@case(set_up=logger_with_file)
def logs_and_prints(logger, index):
    logger.warning("step %d", index)
    print("step", index)


@case(set_up=lambda undo: undo.callback(os.environ.pop, "STEPS_TAKEN"))
def sets_a_variable(_, index):
    os.environ["STEPS_TAKEN"] = os.environ.get("STEPS_TAKEN", "") + "1"
    Path("kept").write_text(os.environ["STEPS_TAKEN"])


@case(set_up=lambda undo: undo.enter_context(ThreadPoolExecutor(1)))
def hands_work_to_an_executor(executor, index):
    executor.submit(Path(f"by {index}").touch, exist_ok=False).result()


def ends_of(make_pair, receive):
    def set_up(undo):
        ours, theirs = map(undo.enter_context, make_pair())
        undo.callback(lambda: Path("received").write_text(repr(receive(theirs))))
        return ours

    return set_up


@case(set_up=ends_of(socket.socketpair, lambda end: end.recv(99)))
def sends_on_a_socket(end, index):
    end.sendall(b"x")


@case(set_up=ends_of(multiprocessing.Pipe, lambda end: list(iter(lambda: end.poll() and end.recv(), False))))
def sends_on_a_pipe(end, index):
    end.send("x")


@case("uses a generator object", set_up=lambda undo: (number for number in range(4)))
def reads_a_generator(numbers, index):
    assert next(numbers) == index


@case("uses a Queue object", set_up=lambda undo: queue.Queue())
def reads_a_queue(items, index):
    items.put(index)
    with suppress(BaseException):  # Not even this lets the replay go on.
        assert items.get() == index


@case("waits for another thread", set_up=lambda undo: queue.Queue())
def waits_for_an_answer(items, index):
    items.put(index)
    threading.Event().wait(0.001)


@case("uses a Connection object", set_up=lambda undo: sqlite3.connect(":memory:"))
def writes_to_a_database(database, index):
    database.execute(f"create table step_{index} (loss)")


@case("starts a process")
def runs_a_program(_, index):
    subprocess.run([sys.executable, "-S", "-c", f"open('by {index}', 'x')"], check=True)


@case("starts a thread")
def starts_a_thread(_, index):
    (thread := threading.Thread(target=Path(f"by {index}").mkdir)).start()
    thread.join()


@case("calls open")
def writes_past_the_patches(_, index):
    tarfile.open(f"{index}.tar", "x").close()


@case()
def calls_a_function_that_it_imported(_, index):
    mkdir(f"folder {index}")


@case()
def imports_a_plugin(registry, index):
    import registry_of_plugins

    if index == 2:
        import late_plugin  # noqa: F401
    Path(f"plugins {index}").write_text(repr((registry_of_plugins.NAMES, registry_of_plugins.BY_NAME)))


@pytest.fixture
def plugins(tmp_path, monkeypatch):
    (tmp_path / "registry_of_plugins.py").write_text("NAMES, BY_NAME = [], {}")
    (tmp_path / "late_plugin.py").write_text(
        "import registry_of_plugins as r\nr.NAMES.append('late')\nr.BY_NAME[1] = 2"
    )
    monkeypatch.syspath_prepend(tmp_path)
    return lambda: [sys.modules.pop(name, None) for name in ("registry_of_plugins", "late_plugin")]


def needs(name):
    """Before Python 3.11, pathlib holds on to the functions of ``os`` in a way that a replay refuses."""
    uses_pathlib = name in ("sets_a_variable", "hands_work_to_an_executor", "imports_a_plugin")
    return pytest.param(name, marks=pytest.mark.skipif(uses_pathlib and sys.version_info < (3, 11), reason="pathlib"))


@pytest.mark.parametrize("name", [needs(name) for name in CASES])
def test_the_world_is_the_same_with_the_shadow_on_and_off(name, tmp_path, monkeypatch, capsys, plugins):
    act, set_up, skips = CASES[name]

    def run(shadow):
        (folder := tmp_path / str(shadow)).mkdir()
        monkeypatch.chdir(folder)
        with ExitStack() as undo:
            undo.callback(plugins)
            resource = set_up(undo)

            class Acting(Healthy):
                def training_step(self, batch, index):
                    act(resource, index)
                    return self.loss(*batch)

            told = fit(model := Acting(), guard := PrecisionGuard(shadow=shadow, emulate=True))
        files = {path.relative_to(folder): path.is_dir() or path.stat().st_size for path in folder.rglob("*")}
        return (files, frozen(model.net), capsys.readouterr().out), guard.report, told

    functions = open, print, os.mkdir, torch.autograd.backward
    (expected, _, _), (got, report, told) = run(False), run(True)
    assert got == expected
    assert functions == (open, print, os.mkdir, torch.autograd.backward)
    if skips is None:
        assert (told, len(report.checks)) == ([], 3)
    else:
        lines = range(act.__code__.co_firstlineno, act.__code__.co_firstlineno + 6)
        assert any(f"test_outside.py:{line} {skips}" in str(told[0]) for line in lines), told
        assert "in_shadow()" in str(told[0])
        assert str(told[0]).endswith("Training is not affected.")


@pytest.mark.parametrize("profiler", ["simple", "advanced"])
def test_the_trainers_profiler_and_a_kept_experiment_see_each_step_once(profiler):
    class Profiled(Healthy):
        def on_train_start(self):
            self.writer = self.logger.experiment

        def training_step(self, batch, index):
            self.writer.log_metrics({"own": 1}, index)
            assert os.path.basename(self.writer.log_dir) == "version_0"
            with self.trainer.profiler.profile("own") if profiler == "simple" else ExitStack():
                return self.loss(*batch)

    fit(model := Profiled(), guard := PrecisionGuard(emulate=True), logger=CSVLogger("logs"), profiler=profiler)
    assert (guard.report.skipped, len(guard.report.checks)) == ([], 3)
    with open(model.writer.metrics_file_path) as file:
        assert sum(bool(row["own"]) for row in csv.DictReader(file)) == 4
    assert profiler == "advanced" or len(model.trainer.profiler.recorded_durations["own"]) == 4


def test_a_profile_hook_is_given_back():
    def hook(frame, event, argument):
        pass

    sys.setprofile(hook)
    try:
        fit(Healthy(), guard := PrecisionGuard(emulate=True), max_steps=1)
        assert sys.getprofile() is hook
    finally:
        sys.setprofile(None)
    assert guard.report.checks


def test_an_error_of_the_guards_own_is_logged_and_a_trace_is_admitted(monkeypatch, caplog):
    class Appending(Healthy):
        def loss(self, x, y):
            steps.append(1)
            return super().loss(x, y)

    steps = []
    monkeypatch.setattr(Items, "write", lambda self: 1 / 0)
    with caplog.at_level(logging.DEBUG, "lightning_precision_guard"):
        told = fit(Appending(), PrecisionGuard(emulate=True), max_steps=1)
    assert "could not be undone" in str(told[0])
    assert "not affected" not in str(told[0])
    assert "ZeroDivisionError" in caplog.text
    assert "Traceback" in caplog.text
