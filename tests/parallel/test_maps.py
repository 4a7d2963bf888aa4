"""Maps over local threads and joblib's worker processes."""

import multiprocessing
import os
import signal
import subprocess
import sys
import threading
import time
import warnings

import joblib
import numpy as np
import psutil
import pytest
import threadpoolctl
import torch
from joblib.externals.loky import get_reusable_executor

import plantppl as pp
from plantppl.parallel import maps
from plantppl.parallel.maps import map_fits, sum_tasks
from plantppl.threads import get_thread_count

# No `__main__` guard, a closure as `fit=`, and OpenMP's threads already started.
PLAIN_SCRIPT = """
import os, joblib, pandas as pd, torch, plantppl as pp
joblib.cpu_count = lambda: 2
print("started")
model, data = pp.StateSpace("brix", "stem"), pp.simulate.greenhouse(beds=3, trusses=1, days=20)
tables = []

def fit(training):
    with open(f"{thread_count}-{os.getpid()}", "w"):
        return model.clone().fit(training, steps=6)

for thread_count in (1, 2):
    torch.set_num_threads(thread_count)
    torch.ones(10**6).exp()
    tables.append(pp.evaluate.held_out_predictions(model, data, fit=fit))
    assert torch.get_num_threads() == thread_count
pd.testing.assert_frame_equal(*tables, check_exact=True)
"""


@pytest.fixture
def set_thread_count(monkeypatch):
    """Return a function that sets torch's thread count for one test, on a machine with enough cores."""
    monkeypatch.setattr(joblib, "cpu_count", lambda: 64)
    previous_count = torch.get_num_threads()
    yield torch.set_num_threads
    torch.set_num_threads(previous_count)


@pytest.fixture
def two_workers(set_thread_count):
    """Send the items to two worker processes."""
    set_thread_count(2)


def wait_until(predicate, timeout=120):
    deadline = time.monotonic() + timeout
    while not predicate():
        assert time.monotonic() < deadline
        time.sleep(0.02)


def test_plain_script_matches_serial_run_exactly(tmp_path):
    (tmp_path / "script.py").write_text(PLAIN_SCRIPT)
    process = subprocess.run(
        [sys.executable, "script.py"], cwd=tmp_path, capture_output=True, text=True, timeout=200
    )
    assert process.returncode == 0 and process.stdout == "started\n", process.stderr
    assert len(list(tmp_path.glob("1-*"))) == 1
    assert len(list(tmp_path.glob("2-*"))) >= 1
    assert {path.name[2:] for path in tmp_path.glob("1-*")}.isdisjoint(
        path.name[2:] for path in tmp_path.glob("2-*")
    )


def test_daemon_process_runs_serially(monkeypatch, two_workers, recwarn):
    monkeypatch.setattr(multiprocessing.current_process(), "daemon", True)
    assert map_fits(lambda item: os.getpid(), range(4), label="") == [os.getpid()] * 4
    assert not [warning for warning in recwarn if "n_jobs" in str(warning.message)]


@pytest.mark.usefixtures("two_workers")
class TestWorkerProcesses:
    @pytest.fixture(scope="class", autouse=True)
    @classmethod
    def shut_down_workers(cls):
        yield
        get_reusable_executor(reuse=True).shutdown(kill_workers=True)

    def test_results_are_ordered_and_equally_seeded(self):
        results = map_fits(lambda item: (item, os.getpid(), float(torch.rand(()))), range(5), label="")
        items, process_ids, draws = zip(*results, strict=True)
        assert items == (0, 1, 2, 3, 4)
        assert os.getpid() not in process_ids
        assert len(set(draws)) == 1

    def test_workers_use_default_dtype_of_caller(self):
        torch.set_default_dtype(torch.float64)
        try:
            dtypes = map_fits(lambda item: torch.zeros(()).dtype, range(3), label="")
        finally:
            torch.set_default_dtype(torch.float32)
        assert dtypes == [torch.float64] * 3

    def test_large_arrays_are_writable(self):
        array = np.zeros(10**6)
        assert all(map_fits(lambda item: array.flags.writeable, range(3), label=""))

    def test_worker_warnings_are_reissued_once(self):
        with pytest.warns(UserWarning) as records:
            map_fits(lambda text: warnings.warn(text, stacklevel=1), ["a", "b", "b"], label="")
        assert [str(record.message) for record in records] == ["a", "b"]

    def test_progress_bar_reaches_total(self, capsys):
        map_fits(abs, range(3), progress=True, label="Validating")
        output = capsys.readouterr().err
        assert "Validating" in output and "100%" in output

    def test_nested_call_runs_serially(self):
        def is_nested_call_serial(item):
            return map_fits(lambda item: os.getpid(), range(3), label="") == [os.getpid()] * 3

        assert all(map_fits(is_nested_call_serial, range(3), label=""))

    def test_tasks_share_torch_thread_count(self, monkeypatch, set_thread_count):
        def get_thread_limits(item):
            pool_sizes = {pool["num_threads"] for pool in threadpoolctl.threadpool_info()}
            return get_thread_count(), torch.get_num_threads(), pool_sizes

        monkeypatch.setattr(joblib, "cpu_count", lambda: 2)
        set_thread_count(6)
        assert map_fits(get_thread_limits, range(2), label="") == [(3, 1, {1})] * 2
        assert torch.get_num_threads() == get_thread_count() == 6

    def test_worker_error_keeps_type(self):
        parent_id = os.getpid()

        def fit(training):
            options = {"steps": 1} if os.getpid() == parent_id else {"stepz": 1}
            return pp.StateSpace("brix").fit(training, **options)

        data = pp.simulate.greenhouse(beds=3, trusses=1, days=20)
        with pytest.raises(pp.InputError, match="no option 'stepz'"):
            pp.cross_validate(pp.StateSpace("brix"), data, fit=fit)
        assert torch.get_num_threads() == 2

    def test_unpicklable_closure_runs_in_caller(self):
        lock = threading.Lock()
        assert map_fits(lambda item: lock, range(3), label="") == [lock] * 3

    def test_items_of_dead_worker_run_in_caller(self, tmp_path):
        parent_id = os.getpid()

        def exit_in_worker(item):
            if item == 3 and os.getpid() != parent_id:
                (tmp_path / "exited").touch()
                os._exit(1)
            return item

        assert map_fits(exit_in_worker, range(5), label="") == [0, 1, 2, 3, 4]
        assert (tmp_path / "exited").exists()

    def test_keyboard_interrupt_leaves_no_worker_running(self, tmp_path):
        parent_id = os.getpid()

        def sleep_in_worker(item):
            if os.getpid() != parent_id:
                (tmp_path / str(os.getpid())).touch()
                time.sleep(200)

        def interrupt_once_workers_are_busy():
            wait_until(lambda: len(os.listdir(tmp_path)) == 2)
            os.kill(parent_id, signal.SIGINT)

        previous_handler = signal.signal(signal.SIGINT, signal.default_int_handler)
        try:
            threading.Thread(target=interrupt_once_workers_are_busy, daemon=True).start()
            with pytest.raises(KeyboardInterrupt):
                map_fits(sleep_in_worker, range(5), label="")
        finally:
            signal.signal(signal.SIGINT, previous_handler)
        wait_until(lambda: not any(psutil.pid_exists(int(name)) for name in os.listdir(tmp_path)), timeout=10)


@pytest.mark.parametrize("item_count", [1, 8, 9, 70])
def test_sum_adds_each_item_once_in_order(set_thread_count, item_count):
    set_thread_count(3)
    assert sum_tasks(lambda item: [item], range(item_count)) == list(range(item_count))


def test_k_means_uses_torch_thread_count(monkeypatch, set_thread_count):
    from sklearn.cluster import KMeans

    thread_counts = []
    fit = KMeans.fit
    monkeypatch.setenv("OMP_NUM_THREADS", "4")  # otherwise scikit-learn caps it at the core count
    monkeypatch.setattr(
        KMeans,
        "fit",
        lambda self, *args, **kwargs: thread_counts.append(fit(self, *args, **kwargs)._n_threads) or self,
    )
    cube = pp.simulate.leaves(leaves=1, days=[9], size=(16, 24), bands=20)[0]
    for count in (1, 2):
        set_thread_count(count)
        pp.SpectralTopics(4, 8).prepare(cube)
    assert thread_counts == [1, 2]


def test_error_cancels_items_in_other_threads(three_threads):
    results = []
    started = threading.Event()

    def generate_results(item):
        if item == "failing":
            started.wait(10)
            raise pp.InputError("a corrupt image")
        for _ in range(2000):
            started.set()
            time.sleep(0.005)
            yield item

    with pytest.raises(pp.InputError, match="corrupt"):
        maps.stream_in_threads(generate_results, ["long", "failing", "queued"], results.append, max_threads=2)
    assert 0 < len(results) < 1000 and "queued" not in results
