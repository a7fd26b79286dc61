import tracemalloc

import numpy as np
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st
from numpy.testing import assert_allclose, assert_array_equal

import dnnlib
from dnnlib.recording.program import Plan, Program
from dnnlib.recording.tape import Recording

SHAPE = (4, 4)


def chain(x, out, length):
    for step in range(length):
        y = out if step == length - 1 else dnnlib.empty(x.shape, x.dtype)
        dnnlib.entrywise(lambda x: 2 * x + 1, x, out=y)
        x = y


def test_a_chain_fuses_into_one_call_and_needs_no_memory(backend):
    x, out = np.ones((300, 300), order="F"), np.zeros((300, 300), order="F")
    with Recording() as recording:
        chain(x, out, 5)
    assert not out.any()
    program = Program(Plan(recording))
    assert (len(program.calls), program.nbytes) == (1, 0)
    for value in (1, 2):
        x[...] = value
        program()
        assert_array_equal(out, 32 * x + 31)


def test_temporaries_share_memory_and_replay_allocates_nothing():
    x, out = np.eye(200, order="F"), np.zeros((200, 200), order="F")
    with Recording() as recording:
        y = x
        for _ in range(10):
            dnnlib.gemm(2, y, x, 0, y := dnnlib.empty(x.shape, x.dtype))
        dnnlib.copy(y, out)
    program = Program(Plan(recording))
    assert program.nbytes == 2 * x.nbytes
    tracemalloc.start()
    program()
    peak = tracemalloc.get_traced_memory()[1]
    tracemalloc.stop()
    assert peak < x.nbytes / 20
    assert_array_equal(out, 1024 * x)


def test_unread_work_is_dropped_unless_it_may_have_effects():
    seen = []
    declared = dnnlib.kernel(writes="y")(lambda y: seen.append("declared"))
    undeclared = dnnlib.kernel(lambda y: seen.append("undeclared"))
    with Recording() as recording:
        declared(dnnlib.empty(SHAPE, float))
        undeclared(dnnlib.empty(SHAPE, float))
    Program(Plan(recording))()
    assert seen == ["undeclared"]


@pytest.mark.parametrize("look", [np.asarray, bool, np.exp, lambda x: x + 1, lambda x: x.sum()])
def test_values_are_out_of_reach_while_recording(look):
    with Recording(), pytest.raises(TypeError, match=r"@dnnlib\.kernel"):
        look(dnnlib.empty(SHAPE, float))


STEP = st.tuples(
    st.sampled_from(
        ["copy", "transpose", "mix", "in place", "two", "gemm", "half", "store", "sum"]
    ),
    st.integers(0, 99),
    st.integers(0, 99),
)


def perform(steps, state):
    """A program of kernels that alias, overwrite and ignore each other's results."""
    arrays = list(state)
    for action, i, j in steps:
        a, b, new = arrays[i % len(arrays)], arrays[j % len(arrays)], dnnlib.empty(SHAPE, float)
        if action in ("copy", "transpose"):
            dnnlib.copy(a.T if action == "transpose" else a, new)
        elif action == "mix":
            dnnlib.entrywise(lambda a, b: 0.5 * a - b, a, b.T if i % 3 == 0 else b, out=new)
        elif action == "two":
            dnnlib.entrywise(lambda a, b: (a + b, 0.3 * a), a, b, out=(new, a))
        elif action == "gemm":
            dnnlib.gemm(0.1, a, b, 0, new)
        elif action == "half":
            dnnlib.copy(a[:, :2], new[:, 2:])
            dnnlib.copy(b[:, 2:], new[:, :2])
        elif action == "sum":
            dnnlib.reduce(lambda a: a, a, out=(total := dnnlib.empty((1, 4), float)))
            dnnlib.entrywise(lambda b, total: b - 0.1 * total, b, total, out=new)
        elif action == "store":
            dnnlib.copy(a, new := state[j % len(state)])
        else:
            dnnlib.entrywise(lambda a, b: a - 0.25 * b + 1, a, b, out=(new := a))
        arrays.append(new)
    return [arrays[-1], arrays[len(arrays) // 2]]


@settings(max_examples=300)
@given(st.lists(STEP, min_size=1, max_size=14))
def test_no_pass_changes_a_result(steps):
    rng = np.random.default_rng(0)
    direct = [np.asfortranarray(rng.normal(size=SHAPE)) for _ in range(2)]
    replayed = [array.copy(order="F") for array in direct]
    with dnnlib.using("numpy"):
        with Recording() as recording:
            outputs = perform(steps, replayed)
        program = Program(Plan(recording, outputs=outputs))
        for _ in range(2):
            expected = perform(steps, direct)
            program()
            assert_allclose(
                [*map(program.array, outputs), *replayed], [*expected, *direct], rtol=1e-13
            )
