"""What a server does with a model: call it from many threads, fork, and pickle."""

import copy
import os
import pickle
import threading
import time
from concurrent.futures import ThreadPoolExecutor

import numpy as np
import pytest
import tvm
from tvm import relax
from tvm.script import tirx as T

import d2py
from d2py.runtime import team, threads
from d2py.utils.cores import usable_cores
from tests.cpu.support import assert_close, module
from tests.runtime.support import in_new_process, linux_only

X = np.arange(8, dtype="float32")
two_cores = pytest.mark.skipif(len(usable_cores()) < 2, reason="needs two cores")


@T.prim_func(private=True, s_tir=True)
def visiting(x: T.Buffer((8,), "float32"), y: T.Buffer((8,), "float32")):
    for i in T.parallel(8):
        T.call_packed("tests.visit", i)
        y[i] = x[i] + 1


@T.prim_func(private=True, s_tir=True)
def with_barrier(x: T.Buffer((8,), "float32"), y: T.Buffer((8,), "float32")):
    with T.attr(0, "pragma_parallel_launch_point", 1):
        for i in T.parallel(8, annotations={"pragma_parallel_barrier_when_finish": 1}):
            y[i] = x[i]
        for i in T.parallel(4):
            y[i] += y[i + 4]


@T.prim_func(private=True, s_tir=True)
def counting(x: T.Buffer((8,), "float32"), y: T.Buffer((8,), "float32")):
    for i in range(8):
        y[i] = 0
    for _ in range(125):
        for i in T.parallel(8):
            y[i] += 1


def calling(kernel):
    def body(x):
        return relax.call_tir(relax.BlockBuilder.current().add_func(kernel, "kernel"), [x], x.ty)

    return module(body, X)


@pytest.fixture(autouse=True)
def new_teams(monkeypatch):
    """A team remembers that its helpers were late."""
    monkeypatch.setattr(team, "_idle", [])
    monkeypatch.setattr(team, "_teams", [])


@pytest.fixture
def visited(monkeypatch):
    """`visited(visit, threads)` is a model that calls `visit(i)` within its parallel loop."""
    monkeypatch.setattr(team, "GRACE", 1e9)  # a visit may hold a helper up

    def build(visit, threads):
        tvm.register_global_func("tests.visit", visit, override=True)
        return d2py.build(calling(visiting), threads=threads)

    return build


@two_cores
@pytest.mark.parametrize("count", [1, 2])
def test_threads_holds_in_any_calling_thread(visited, count):
    seen, together = set(), threading.Barrier(count, timeout=60)

    def visit(_):
        seen.add(threading.get_ident())
        together.wait()

    def threads_in_a_call():
        seen.clear()
        np.testing.assert_array_equal(model(X)[0], X + 1)
        assert threading.get_ident() in seen
        return len(seen)

    model = visited(visit, count)
    with ThreadPoolExecutor(1) as pool:
        assert threads_in_a_call() == pool.submit(threads_in_a_call).result() == count


@two_cores
@pytest.mark.parametrize("failing", [0, 4])
def test_a_failed_task_fails_its_call_and_no_other(visited, failing):
    failures, together = [failing], threading.Barrier(2, timeout=60)

    def visit(i):
        if i in (0, 4):  # each thread's first
            together.wait()
        if i in failures:
            raise RuntimeError("This task failed.")

    model = visited(visit, 2)
    with pytest.raises(RuntimeError, match="failed"):
        model(X)
    failures.clear()
    np.testing.assert_array_equal(model(X)[0], X + 1)


@two_cores
@pytest.mark.parametrize("asked", [2, 500])
def test_a_team_has_a_row_for_each_task_whatever_python_counts(model, toy, monkeypatch, asked):
    model(*toy[1])  # installs the launcher
    monkeypatch.setattr(os, "cpu_count", lambda: 1)  # as with PYTHON_CPU_COUNT=1
    team.run(lambda: None, asked)
    (board,) = (each.board for each in team._teams)
    assert 2 <= board[team.THREADS] < len(board) // team.ROW


@two_cores
@pytest.mark.parametrize("stuck", [0, 4])
def test_the_other_thread_takes_over_what_a_stuck_one_has_not_claimed(visited, stuck):
    visits, together, freed = [], threading.Barrier(2, timeout=60), threading.Event()

    def visit(i):
        if i in (0, 4):  # each thread's first
            together.wait()
        if i == stuck:
            assert freed.wait(60)
        visits.append(i)
        if len(visits) == 6:
            freed.set()

    np.testing.assert_array_equal(visited(visit, 2)(X)[0], X + 1)
    own = 4 - stuck  # and then the stuck thread's, from the back
    assert visits == [*range(own, own + 4), stuck + 3, stuck + 2, stuck, stuck + 1]


@two_cores
def test_a_caller_does_not_wait_for_a_helper_that_never_begins(visited, monkeypatch):
    visits = []
    model = visited(visits.append, 2)
    monkeypatch.setattr(team, "_serve", lambda *_: time.sleep(0.01))
    np.testing.assert_array_equal(model(X)[0], X + 1)
    assert sorted(visits) == list(range(8))


@two_cores
def test_a_helper_that_keeps_being_late_is_spared_for_a_while(visited, monkeypatch):
    together, done, clock = threading.Barrier(2, timeout=60), threading.Event(), [0.0]
    counts = []

    def visit(i):
        if i in (0, 4) and len(counts) < 2:
            together.wait()
            if i == 4 and done.wait(60):
                time.sleep(10 * (time.perf_counter() - start) + 0.05)
        if i == 6:  # the caller's last
            done.set()

    model = visited(visit, 2)
    monkeypatch.setattr(team, "GRACE", 0.01)
    monkeypatch.setattr(team, "monotonic", lambda: clock[0])
    model._idle["main"].append(model._start()["main"])  # or starting it would lengthen the sleep
    for seconds in (0, 0.01, 0.01, 0.01, 10):
        clock[0] += seconds
        done.clear()
        start = time.perf_counter()
        np.testing.assert_array_equal(model(X)[0], X + 1)
        counts.append(team._teams[0].board[team.THREADS])
    assert counts == [2, 2, 1, 1, 2]


@two_cores
def test_helpers_sleep_between_calls(visited):
    visited(lambda _: None, 2)(X)
    (awake,), deadline = team._teams[0].awake, time.monotonic() + 60
    while awake.is_set():
        assert time.monotonic() < deadline
        time.sleep(0.01)


@pytest.mark.parametrize("count", [2, 3, 16, 50])
def test_any_number_of_threads_does_each_task_once(count, monkeypatch):
    """More threads than cores, so that they are interrupted anywhere."""
    monkeypatch.setattr(os, "cpu_count", lambda: count)
    monkeypatch.setattr(team, "GRACE", 1e9)
    model = d2py.build(calling(counting))
    model.threads = count
    for _ in range(200):
        np.testing.assert_array_equal(model(X)[0], np.full(8, 125))


def test_a_kernel_with_a_barrier_between_its_loops_is_right():
    assert d2py.build(calling(with_barrier))(X)[0].tolist() == [4, 6, 8, 10, 4, 5, 6, 7]


@two_cores
def test_stock_tvm_keeps_its_own_pool(model):
    seen, together = set(), threading.Barrier(2, timeout=60)

    def visit(_):
        seen.add(threading.get_ident())
        together.wait()

    tvm.register_global_func("tests.visit", visit, override=True)
    threads.use_threads(2)
    y = tvm.runtime.tensor(np.zeros_like(X))
    tvm.compile(visiting.with_attr("global_symbol", "main"), "llvm")(tvm.runtime.tensor(X), y)
    assert len(seen) == 2 and y.numpy().tolist() == (X + 1).tolist()


@linux_only
def test_callers_that_end_leave_no_threads(model, toy):
    def request():
        model(*toy[1])
        counts.append(len(os.listdir("/proc/self/task")))

    counts = []
    for _ in range(50):
        (caller := threading.Thread(target=request)).start()
        caller.join()
    assert len(counts) == 50 and np.median(counts) <= counts[0]


@linux_only
@pytest.mark.parametrize("method", ["fork", "spawn"])
def test_workers_run_a_model_that_has_run_in_their_parent(saved, toy, tmp_path, method):
    np.savez(tmp_path / "inputs.npz", *toy[1])
    program = """
        import json, multiprocessing, operator, os, sys, numpy, d2py
        _, path, inputs, method = sys.argv
        model, (x, y) = d2py.Model.load(path, threads=2), numpy.load(inputs).values()
        wanted = model(x, y)[0]
        with multiprocessing.get_context(method).Pool(1) as pool:
            pickled = pool.apply_async(operator.call, (model, x, y)).get(100)[0]
        if not os.fork():  # a worker of a preloading server, which ends as a program does
            results = model(x, y)[0], d2py.Model.load(path)(x, y)[0]
            sys.exit(not all(numpy.array_equal(result, wanted) for result in results))
        print(json.dumps([numpy.array_equal(pickled, wanted), os.wait()[1]]))
    """
    assert in_new_process(program, saved, tmp_path / "inputs.npz", method) == [True, 0]


def test_a_built_model_can_be_pickled_and_copied(toy, asset):
    asset("g++")
    model = d2py.build(toy[0], threads=1)
    for _ in range(2):
        model = pickle.loads(pickle.dumps(model))
    for each in (model, copy.deepcopy(model)):
        assert each.threads == 1
        assert_close(each(*toy[1])[0], toy[2][0])


def test_tvms_line_about_clock_speeds_is_kept_from_users(monkeypatch, capfd):
    def noisy(name):
        return lambda *_: os.write(2, b"more than two frequencies detected!" * ("config" in name))

    monkeypatch.setattr(threads, "pool_would_warn", lambda: True)
    monkeypatch.setattr(threads.tvm_ffi, "get_global_func", noisy)
    with ThreadPoolExecutor(1) as pool:
        pool.submit(threads.use_threads, 1).result()
    os.write(2, b"what follows is shown")
    assert capfd.readouterr().err == "what follows is shown"
