"""Recorded work on the GPU, and the rules of CUDA that the stand-in holds it to."""

import ctypes
import importlib.util
import re
import threading
from pathlib import Path

import numpy as np
import pytest
from builders import quick, regression

import lightnson as ln
from lightnson._estimators.guard import N_SHARES
from lightnson._estimators.training import steps, trainer
from lightnson.backends import get_backend
from lightnson.backends.cuda import blas, replay, runtime


@pytest.mark.parametrize("dtype", ["float32", "float64"])
@pytest.mark.parametrize(
    "settings",
    [
        {"n_members": 6},
        {"n_members": "auto", "hidden": (), "learn_bandwidths": False, "graph": "joint"},
        {"resolution": {0: 0.1}, "validation_fraction": 0},
        {"input_grid": ln.Grid(2), "output_grid": ln.Grid(2), "n_members": 2},
        {"input_grid": ln.Grid(1, columns=[1]), "output_grid": ln.Grid(1, columns=[0])},
    ],
)
def test_a_replayed_fit_equals_a_plain_one(gpu, settings, dtype, monkeypatch):
    monkeypatch.setattr(steps, "_BLOCK_CELLS", 700)
    x, y = regression(150)
    y[::7, 0] = np.nan
    model = quick(backend=gpu, max_epochs=3, batch_size=16, dtype=dtype, **settings)
    found = []
    for setting, n_threads in ("1", 3), ("0", 1):
        monkeypatch.setenv(replay.SETTING, setting)
        model.set_params(n_threads=n_threads).fit(x, y)
        found.append((model.history_, model.log_prob(*regression(20, seed=1)).tolist()))
    assert found[0] == found[1]


def test_a_graph_that_goes_wrong_is_caught_with_the_remedy(gpu):
    ops = get_backend(gpu)
    total = ops.to_device(np.zeros(3))
    values = iter(range(1, 100))

    def work(backend):
        total[...] = next(values)  # a graph freezes this
        return []

    with pytest.raises(RuntimeError, match="LIGHTNSON_GPU_REPLAY=0"):
        ops.record(work, [total])(1)


def test_the_setting_is_checked(gpu, monkeypatch):
    monkeypatch.setenv(replay.SETTING, "off")
    with pytest.raises(ValueError, match="must be 0 or 1, got 'off'"):
        quick(backend=gpu).fit(*regression(50))


def test_an_epoch_waits_once_and_a_step_takes_less_than_a_call(stand_in, monkeypatch):
    seen, epoch = [], trainer.Trainer.epoch

    def counted(*arguments):
        stand_in.counts.clear()
        gained = epoch(*arguments)
        seen.append(dict(stand_in.counts))
        return gained

    monkeypatch.setattr(trainer.Trainer, "epoch", counted)
    quick(backend="gpu", max_epochs=4, batch_size=32, n_threads=1).fit(*regression(1000))
    for counts in seen[1:4]:  # the guard's epochs follow
        assert counts["waits"] == counts["downloads"] == 1
        assert counts["calls"] <= 29  # the steps of an epoch


@pytest.mark.parametrize("n_members", [1, 12])
def test_predict_moves_only_inputs_and_results(stand_in, n_members):
    model = quick(n_members=n_members, max_epochs=1).fit(*regression(100))
    x, _ = regression(10_000, seed=1)
    expected = model.posterior(x, tol=0.2).mean()
    stand_in.counts.clear()
    found = model.set_params(backend="gpu").posterior(x, tol=0.2).mean()
    assert np.median(np.abs(found - expected)) < 1e-5
    # Unfamiliar rows come in batches of their own, one for each share of the guard's.
    assert stand_in.counts["uploads"] + stand_in.counts["downloads"] <= 20 + 4 * N_SHARES
    assert stand_in.counts["downloaded bytes"] <= found.nbytes + 8  # and the device's first trial


def test_each_member_has_a_stream_of_its_own(gpu):
    ops, together = get_backend(gpu), threading.Barrier(3)

    def pointer(item):
        together.wait(30)
        return ops.xp.cuda.get_current_stream().ptr

    assert len(set(ops.side_by_side(pointer, range(3)))) == 3


def capture(cupy, work):
    with cupy.cuda.Stream(non_blocking=True) as stream:
        stream.begin_capture()
        try:
            work()
        finally:
            graph = stream.end_capture()
    return graph


def multiply(cupy, target, factors, size=2):
    runtime.launch(cupy, "multiply", target.dtype, size, target, factors, size)


def test_the_stand_in_freezes_arguments_and_pointers(stand_in):
    first, second, twos = (stand_in.full(2, value, "float32") for value in (1, 1, 2))
    chosen = {"target": first, "size": 1}
    graph = capture(stand_in, lambda: multiply(stand_in, factors=twos, **chosen))
    assert first.get().tolist() == [1, 1]  # a capture does no work
    chosen.update(target=second, size=2)
    graph.launch()
    graph.launch()
    assert (first.get().tolist(), second.get().tolist()) == ([4, 1], [1, 1])


@pytest.mark.parametrize(
    ("mistake", "message"),
    [
        (lambda cupy, a: a.get(), "a transfer"),
        (lambda cupy, a: a.set(np.ones((2, 2))), "a transfer"),
        (lambda cupy, a: cupy.asarray(np.ones(2)), "a transfer"),
        (lambda cupy, a: cupy.cuda.get_current_stream().synchronize(), "a wait"),
        (lambda cupy, a: cupy.empty(2, "float32"), "an allocation"),
        (lambda cupy, a: a + 1, "an allocation"),
        (lambda cupy, a: cupy.dot(a, a, out=a), "CuPy's cuBLAS"),
    ],
)
def test_the_stand_in_refuses_what_a_capture_cannot_hold(stand_in, mistake, message):
    array = stand_in.asarray(np.ones((2, 2)))
    with pytest.raises(stand_in.CudaError, match=f"{message} during a capture"):
        capture(stand_in, lambda: mistake(stand_in, array))


def test_the_stand_in_refuses_a_graph_whose_memory_was_freed(stand_in):
    arrays = [stand_in.full(2, 1, "float32") for _ in range(2)]
    graph = capture(stand_in, lambda: multiply(stand_in, *arrays))
    graph.launch()
    arrays.pop()
    with pytest.raises(stand_in.CudaError, match="freed"):
        graph.launch()


def test_the_stand_in_refuses_to_read_what_another_stream_writes(stand_in):
    with stand_in.cuda.Stream(non_blocking=True) as stream:
        array = stand_in.full(2, 1, "float32")
    with pytest.raises(stand_in.CudaError, match="another stream"):
        array.get()
    stream.synchronize()
    assert array.get().tolist() == [1, 1]


# What each type of the header may be passed as. A pointer to the device is a bare address.
C_TYPES = {
    "cublasHandle_t": {ctypes.c_void_p},
    "cublasHandle_t*": {ctypes.POINTER(ctypes.c_void_p)},
    "cudaStream_t": {ctypes.c_void_p},
    "cublasOperation_t": {ctypes.c_int},
    "cublasPointerMode_t": {ctypes.c_int},
    "int": {ctypes.c_int},
    "size_t": {ctypes.c_size_t},
    "void*": {ctypes.c_void_p},
    "float*": {ctypes.c_void_p},
    "double*": {ctypes.c_void_p},
}
ON_HOST = {"float*": {ctypes.POINTER(ctypes.c_float)}, "double*": {ctypes.POINTER(ctypes.c_double)}}


def test_the_cublas_signatures_are_those_of_its_header(require):
    require(importlib.util.find_spec("cupy"), "CuPy")
    folder = importlib.import_module("cuda.pathfinder").find_nvidia_header_directory("cublas")
    require(folder, "the header of cuBLAS")
    header = (Path(folder) / "cublas_api.h").read_text(encoding="utf-8")
    for name, ours in blas.SIGNATURES.items():
        (declared,) = re.findall(rf"cublasStatus_t\s+CUBLASWINAPI\s+{name}\(([^)]*)\)", header)
        for parameter, passed in zip(declared.split(","), ours, strict=True):
            *_, kind, called = parameter.split()
            assert passed in (ON_HOST if called in ("alpha", "beta") else C_TYPES)[kind], name
    constants = {
        "CUBLAS_OP_N": 0,
        "CUBLAS_OP_T": 1,
        "CUBLAS_POINTER_MODE_HOST": blas.RESULT_ON_HOST,
        "CUBLAS_POINTER_MODE_DEVICE": blas.RESULT_ON_DEVICE,
    }
    for name, value in constants.items():
        assert f"{name} = {value}" in header


@pytest.mark.parametrize("n_spoilt", [2, 3])
def test_a_capture_that_another_thread_spoils_is_tried_again(n_spoilt, stand_in, monkeypatch):
    x, y = regression(100)
    model = quick(max_epochs=1, backend="gpu", n_threads=1)
    expected = model.fit(x, y).log_prob(x, y)
    turns, end_capture = iter(range(1000)), stand_in.cuda.Stream.end_capture

    def spoilt(stream):
        graph = end_capture(stream)
        if next(turns) < n_spoilt:
            raise stand_in.CudaError("cudaErrorStreamCaptureInvalidated")
        return graph

    monkeypatch.setattr(stand_in.cuda.Stream, "end_capture", spoilt)
    if n_spoilt == 2:
        np.testing.assert_array_equal(model.fit(x, y).log_prob(x, y), expected)
    else:
        with pytest.raises(RuntimeError, match="LIGHTNSON_GPU_REPLAY=0"):
            model.fit(x, y)
