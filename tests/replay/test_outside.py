"""Files, processes, threads and logs see each step once. A step that a replay could not undo is recorded instead."""

import asyncio
import csv
import functools
import hashlib
import io
import itertools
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
import weakref
from concurrent.futures import ProcessPoolExecutor, ThreadPoolExecutor
from contextlib import ExitStack, contextmanager, suppress
from multiprocessing.pool import ThreadPool
from os import mkdir
from pathlib import Path

import numpy as np
import pytest
import torch
from lightning.pytorch.loggers import CSVLogger
from PIL import Image
from tqdm import tqdm

from lightning_precision_guard import PrecisionGuard
from lightning_precision_guard._replay.snapshots import Items
from tests.helpers import Healthy, fit, loader
from tests.replay.harness import counting_replays, frozen

CASES = {}


def case(set_up=lambda undo: None, runs_again=False):
    def add(function):
        CASES[function.__name__] = function, set_up, runs_again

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


@case(set_up=lambda undo: (undo.callback(torch.nn.modules.module._global_forward_hooks.clear), [])[1], runs_again=True)
def registers_a_global_hook_once(handles, index):
    if not handles:
        handles.append(torch.nn.modules.module.register_module_forward_hook(lambda module, args, output: output / 2))


@case(set_up=lambda undo: threading.Semaphore(4))
def counts_down_a_semaphore(semaphore, index):
    assert semaphore.acquire(blocking=False)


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


@case(set_up=logger_with_file, runs_again=True)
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


@case(set_up=lambda undo: (number for number in range(4)))
def reads_a_generator(numbers, index):
    assert next(numbers) == index


@case(set_up=lambda undo: queue.Queue())
def reads_a_queue(items, index):
    items.put(index)
    with suppress(BaseException):  # Not even this lets the replay go on.
        assert items.get() == index


@case(set_up=lambda undo: threading.Event())
def sets_an_event(event, index):
    assert event.is_set() == bool(index)
    event.set()


@case(set_up=lambda undo: threading.Lock())
def holds_a_lock_from_step_to_step(lock, index):
    assert lock.acquire(blocking=False) == (index == 0)


@case(set_up=lambda undo: (threading.Lock(), threading.Event()), runs_again=True)
def takes_a_lock_and_looks_at_an_event(held, index):
    with held[0]:
        assert not held[1].is_set()
        assert threading.current_thread().name


@case(set_up=lambda undo: undo.enter_context(ProcessPoolExecutor(1, multiprocessing.get_context("spawn"))))
def waits_for_a_process_pool(pool, index):
    pool.submit(os.mkdir, os.path.abspath(f"by {index}")).result()


@case(set_up=lambda undo: undo.enter_context(ThreadPool(1)))
def waits_for_an_old_style_pool(pool, index):
    pool.apply(os.mkdir, [f"by {index}"])


@case()
def runs_an_event_loop(_, index):
    asyncio.run(asyncio.to_thread(os.mkdir, f"by {index}"))


@case(set_up=lambda undo: multiprocessing.Value("i", 0))
def counts_in_shared_memory(count, index):
    count.value += 1
    assert count.value == index + 1


@case(set_up=lambda undo: iter(loader()))
def reads_a_second_loader(batches, index):
    torch.save(next(batches)[0].clone(), f"batch {index}")


@case(set_up=lambda undo: itertools.count().__next__)
def counts_through_a_bound_method(count, index):
    assert count() == index


@case(set_up=lambda undo: undo.callback(id, numbers := (n for n in range(4))) and weakref.ref(numbers))
def reads_a_generator_through_a_weak_reference(reference, index):
    assert next(reference()) == index


def filled_cache(undo):
    get = functools.cache(itertools.count)
    get()
    return get


@case(set_up=filled_cache)
def reads_a_cached_iterator(get, index):
    assert next(get()) == index


@case(set_up=lambda undo: hashlib.md5())
def updates_a_hash(digest, index):
    digest.update(b"x")
    assert digest.digest() == hashlib.md5(b"x" * (index + 1)).digest()


@case(set_up=lambda undo: Image.new("L", (1, 1)).im)
def writes_to_an_extensions_object(pixels, index):
    pixels.putpixel((0, 0), pixels.getpixel((0, 0)) + 1)
    assert pixels.getpixel((0, 0)) == index + 1


@case(set_up=lambda undo: [Path(str(index)).touch() for index in range(4)])
def deletes_from_c(_, index):
    list(map(os.remove, [str(index)]))


@case(set_up=lambda undo: functools.partial(os.mkdir, mode=0o700))
def makes_a_folder_from_c(make, index):
    make(str(index))


class Tally:
    def __init__(self):
        self.rows = []

    @contextmanager
    def counted(self):
        try:
            yield
        finally:
            self.count()

    def count(self):
        self.rows.append(1)


@case(set_up=lambda undo: Tally())
def cleans_up_after_a_refusal(tally, index):
    try:
        with torch.no_grad(), tally.counted():
            os.mkdir(f"tried {index}")
    finally:
        try:
            os.mkdir(f"cleaned {index}")
        finally:
            os.mkdir(f"cleaned again {index}")
    assert len(tally.rows) == index + 1


@case(set_up=lambda undo: Path("table").write_text("[1]"), runs_again=True)
def reads_a_file_and_writes_to_memory(_, index):
    assert json.loads(Path("table").read_text()) == [1]
    assert "table" in [entry.name for entry in os.scandir()]
    torch.save(torch.ones(1), buffer := io.BytesIO())
    assert hashlib.md5(buffer.getvalue()).digest()


@case(set_up=lambda undo: undo.enter_context(tqdm(total=4, file=io.StringIO())), runs_again=True)
def moves_a_progress_bar(bar, index):
    bar.update()
    assert bar.n <= index + 1


@case(set_up=lambda undo: (iter(loader()), queue.Queue(), undo.enter_context(open("kept", "w"))), runs_again=True)  # noqa: SIM115
def only_holds_what_is_off_limits(held, index):
    assert isinstance(held[1], queue.Queue)


@case(set_up=lambda undo: sqlite3.connect(":memory:"))
def writes_to_a_database(database, index):
    database.execute(f"create table step_{index} (loss)")


@case()
def runs_a_program(_, index):
    subprocess.run([sys.executable, "-S", "-c", f"open('by {index}', 'x')"], check=True)


@case()
def starts_a_thread(_, index):
    (thread := threading.Thread(target=Path(f"by {index}").mkdir)).start()
    thread.join()


@case()
def writes_past_the_patches(_, index):
    tarfile.open(f"{index}.tar", "x").close()


@case()
def calls_a_function_that_it_imported(_, index):
    mkdir(f"folder {index}")


@case(runs_again=True)
def imports_a_plugin(registry, index):
    import registry_of_plugins

    if index == 2:
        import late_plugin  # noqa: F401
    print(registry_of_plugins.NAMES if index == 3 else None)


@pytest.fixture
def plugins(tmp_path, monkeypatch):
    (tmp_path / "registry_of_plugins.py").write_text("NAMES, BY_NAME = [], {}")
    (tmp_path / "late_plugin.py").write_text(
        "import registry_of_plugins as r\nr.NAMES.append('late')\nr.BY_NAME[1] = 2"
    )
    monkeypatch.syspath_prepend(tmp_path)
    return lambda: [sys.modules.pop(name, None) for name in ("registry_of_plugins", "late_plugin")]


@pytest.mark.parametrize("name", CASES)
def test_the_world_is_the_same_with_the_shadow_on_and_off(name, tmp_path, monkeypatch, capsys, plugins):
    act, set_up, runs_again = CASES[name]
    act, replays = counting_replays(act)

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

    functions = open, print, os.remove, torch.autograd.backward
    (expected, _, _), (got, report, told) = run(False), run(True)
    assert got == expected
    assert functions == (open, print, os.remove, torch.autograd.backward)
    assert (told, len(report.checks)) == ([], 3)
    assert bool(replays) == runs_again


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
