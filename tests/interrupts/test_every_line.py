"""An exception, or a signal handler's save, at each line of a call in turn."""

import gc
import os
import shutil
import sys
import tempfile
from collections import defaultdict
from pathlib import Path

import pytest
import torch
from tensordict import TensorDict

import rbpipe
from tests.interrupts.cases import KINDS, as_lists, behaviour, both, holds_no_lock, in_use, steps
from tests.support import eventually, leftovers

PACKAGE = str(Path(rbpipe.__file__).parent)
pytestmark = pytest.mark.filterwarnings("ignore:share_next")
# A line that runs many times is tried at its last, and in the soak run at each.
THOROUGHNESS = [False, pytest.param(True, marks=pytest.mark.soak)]


class Preempted(Exception):
    pass


@pytest.fixture
def tmp_path(tmp_path):
    """In RAM if possible, since a disk takes longer to replace a file than a save takes in all."""
    in_ram = "/dev/shm" if os.access("/dev/shm", os.W_OK) else tmp_path
    with tempfile.TemporaryDirectory(dir=in_ram) as folder:
        yield Path(folder)


def traced(call, at_line, within=PACKAGE):
    """Run ``call``, with ``at_line(place)`` before each line that it runs under that path."""

    def trace(frame, event, _):
        if not frame.f_code.co_filename.startswith(within):
            return None
        if event == "line":
            at_line((frame.f_code.co_filename, frame.f_lineno))
        return trace

    sys.settrace(trace)
    try:
        call()
    finally:
        sys.settrace(None)


def moments(call, each):
    """(line, how often it has run before) for the lines of a call."""
    counts = defaultdict(int)
    traced(call, lambda place: counts.__setitem__(place, counts[place] + 1))
    return [(at, n) for at, runs in counts.items() for n in (range(runs) if each else [runs - 1])]


def thinned(found, is_tried_elsewhere):
    """Every eighth moment of the lines that another test tries too, and all of the others."""
    from_the_end = enumerate(found, 1 - len(found))
    return [moment for n, moment in from_the_end if n % 8 == 0 or not is_tried_elsewhere(moment[0])]


def run_with(call, moment, action):
    visits = iter(range(10**9))

    def at_line(place):
        if place == moment[0] and next(visits) == moment[1]:
            action()

    traced(call, at_line, within=moment[0][0])


def interrupt(call, moment, number):
    error = (KeyboardInterrupt, Preempted)[number % 2]

    def fail():
        raise error

    try:
        run_with(call, moment, fail)
    except error as caught:
        return caught  # with its traceback, which keeps every frame's objects alive


def first_of(rows):
    return {name: first_of(v) if isinstance(v, dict) else v[:, 0] for name, v in rows.items()}


def one_row(kind):
    return TensorDict(steps(1, 16), [1])[0] if KINDS[kind].rows is steps else first_of(both(1, 16))


def changed_rows(buffer):
    batch = buffer[:].flatten()[2:5]
    return batch.set(("next", "done"), ~batch["next", "done"]).set("x", -batch["x"])


def prepared(method, make_arguments):
    def prepare(buffer, kind, folder):
        arguments = make_arguments(buffer, kind, folder)
        return lambda: getattr(buffer, method)(*arguments)

    return prepare


CALLS = {
    "add": prepared("add", lambda _, kind, __: [one_row(kind)]),
    "extend": prepared("extend", lambda _, kind, __: [KINDS[kind].rows(8, 16)]),
    "overfill": prepared("extend", lambda _, kind, __: [KINDS[kind].rows(30, 16)]),
    "first write": prepared("extend", lambda _, kind, __: [KINDS[kind].rows(12)]),
    "sample": prepared("sample", lambda *_: []),
    "sample another size": prepared("sample", lambda *_: [2]),
    "sample with a timeout": prepared("sample", lambda *_: [None, False, 60]),
    "update_priority": prepared("update_priority", lambda *_: [[1, 2], [9.0, 0.5]]),
    "update_rows": prepared(
        "update_rows", lambda buffer, *_: [changed_rows(buffer), ["x", ("next", "done")]]
    ),
    "end_episodes": prepared("end_episodes", lambda *_: []),
    "empty": prepared("empty", lambda *_: []),
    "loads": prepared("loads", lambda _, __, folder: [folder]),
}
CASES = [
    *(("packed", call) for call in ("add", "sample", "update_priority", "first write")),
    *(("rich", call) for call in ("extend", "overfill", "update_rows", "empty", "end_episodes")),
    *(("shared", call) for call in ("add", "first write", "sample", "update_rows", "loads")),
    *(("compressed", call) for call in ("extend", "sample")),
    *(("objects", call) for call in ("extend", "empty")),
    *(("device", call) for call in ("extend", "update_rows")),
    *(("prefetched", call) for call in ("extend", "sample", "sample another size", "loads")),
    *(("timed", call) for call in ("sample", "update_rows")),
    *((kind, call) for kind in ("best", "queue") for call in ("extend", "sample")),
    ("lagging", "update_priority"),
    ("async", "sample"),
    ("epochs", "sample"),
    *(("limited", call) for call in ("add", "sample with a timeout")),
]


# These cases share most of their lines with another. Only the soak run tries all of those again.
RELATIVES = {
    ("rich", "overfill"): ("rich", "extend"),
    ("compressed", "extend"): ("rich", "extend"),
    ("shared", "add"): ("rich", "extend"),
    ("shared", "update_rows"): ("rich", "update_rows"),
    ("shared", "first write"): ("packed", "first write"),
    ("shared", "loads"): ("prefetched", "loads"),
}


def other_state(kind, folder):
    with in_use(kind) as other:
        other.extend(KINDS[kind].rows(3, 70))
        other.sample()
        other.dumps(folder)


class Case:
    def __init__(self, kind, name, folder):
        self.kind, self.name, self.folder = kind, name, folder
        other_state(kind, folder)
        self.old = behaviour(self.start()[0], kind)
        buffer, call = self.start()
        call()
        self.new = behaviour(buffer, kind)
        assert self.old != self.new

    def start(self):
        buffer = KINDS[self.kind].new() if self.name == "first write" else in_use(self.kind)
        return buffer, CALLS[self.name](buffer, self.kind, self.folder)

    def moments(self, each):
        buffer, call = self.start()
        with buffer:
            return moments(call, each)

    def lines(self):
        return {line for line, _ in self.moments(each=False)}


@pytest.mark.parametrize("each", THOROUGHNESS)
@pytest.mark.parametrize(("kind", "name"), CASES)
def test_an_exception_at_any_line_leaves_the_old_state_or_the_new(kind, name, each, tmp_path):
    case, outcomes = Case(kind, name, tmp_path), set()
    found = case.moments(each)
    if not each and (kind, name) in RELATIVES:
        found = thinned(
            found, Case(*RELATIVES[kind, name], tmp_path / "relative").lines().__contains__
        )
    for number, moment in enumerate(found):
        buffer, call = case.start()
        caught = interrupt(call, moment, number)
        assert holds_no_lock(buffer, tmp_path), moment
        seen = behaviour(buffer, kind)
        assert seen in (case.old, case.new), moment
        if caught:
            outcomes.add(seen == case.new)
    assert outcomes == {False, True}
    del caught, buffer, call
    gc.collect()
    eventually(lambda: not leftovers())


@pytest.mark.parametrize(("kind", "name"), [case for case in CASES if case[1] != "loads"])
def test_a_save_from_a_handler_at_any_line_holds_the_old_state_or_the_new(kind, name, tmp_path):
    case, states = Case(kind, name, tmp_path), {}

    def save(_):
        state = buffer.state_dict()
        states.setdefault(str([part["checksum"] for part in state["parts"].values()]), state)

    buffer, call = case.start()
    traced(call, save)
    assert behaviour(buffer, kind) == case.new
    for state in states.values():
        restored = KINDS[kind].new()
        restored.load_state_dict(state)
        assert behaviour(restored, kind) in (case.old, case.new)


def loaded(kind, folder):
    buffer = KINDS[kind].new()
    buffer.loads(folder)
    return behaviour(buffer, kind)


@pytest.mark.parametrize("each", THOROUGHNESS)
def test_an_exception_at_any_line_of_a_save_leaves_the_old_checkpoint_or_the_new(each, tmp_path):
    first, folder, buffer = tmp_path / "first", tmp_path / "saved", in_use("shared")
    other_state("shared", first)
    shutil.copytree(first, folder)
    found = moments(lambda: buffer.dumps(folder), each)
    old, new, outcomes = loaded("rich", first), loaded("rich", folder), set()
    for number, moment in enumerate(found):
        shutil.rmtree(folder)
        shutil.copytree(first, folder)
        caught = interrupt(lambda: buffer.dumps(folder), moment, number)
        assert holds_no_lock(buffer, folder), moment
        seen = loaded("rich", folder)
        assert seen in (old, new), moment
        if caught:
            outcomes.add(seen == new)
    assert outcomes == {False, True}


@pytest.mark.parametrize(
    ("outer", "is_thorough"),
    [("dumps", True), ("loads", False), pytest.param("loads", True, marks=pytest.mark.soak)],
)
def test_a_handler_can_save_to_the_folder_that_the_interrupted_call_uses(
    outer, is_thorough, tmp_path
):
    folder, buffer, second = tmp_path / "saved", in_use("packed"), in_use("packed")
    second.extend(KINDS["packed"].rows(4, 30))
    buffer.dumps(folder)
    whole = [as_lists(each[:]) for each in (buffer, second)]

    def call():
        getattr(buffer, outer)(folder)

    found = moments(call, each=False)
    if not is_thorough:
        on_the_folder = {"folder", "locking", "manifest", "targets"}
        found = thinned(found, lambda line: Path(line[0]).stem not in on_the_folder)
    for moment in found:
        buffer.dumps(folder)
        run_with(call, moment, lambda: second.dumps(folder))
        with KINDS["packed"].new() as restored:
            restored.loads(folder)
            assert as_lists(restored[:]) in whole, moment
        assert holds_no_lock(buffer, folder), moment


@pytest.mark.parametrize("is_thorough", THOROUGHNESS)
def test_a_mixture_is_loaded_whole_or_not_at_all(is_thorough, tmp_path):
    def mixture():
        return rbpipe.Mixture([in_use("packed"), in_use("limited")], [1, 1], 4, seed=0, prefetch=1)

    def batches(mixed):
        with mixed:
            return [as_lists(mixed.sample()) for _ in range(3)]

    saved = mixture()
    for buffer in saved.buffers:
        buffer.extend(KINDS["packed"].rows(9, 40))
    saved.sample()
    saved.dumps(tmp_path)
    states, first = (batches(mixture()), batches(saved)), mixture()
    found = moments(lambda: first.loads(tmp_path), each=False)
    if not is_thorough:
        found = thinned(found, Case("prefetched", "loads", tmp_path / "one").lines().__contains__)
    for number, moment in enumerate(found):
        mixed = mixture()
        interrupt(lambda mixed=mixed: mixed.loads(tmp_path), moment, number)
        assert batches(mixed) in states, moment


@pytest.mark.parametrize(
    "change",
    [
        lambda buffer: buffer.add(one_row("packed")),
        lambda buffer: buffer.update_priority([1], torch.ones(1)),
        lambda buffer: buffer.load_state_dict(buffer.state_dict()),
        lambda buffer: buffer.empty(),
    ],
)
def test_a_handler_that_interrupts_a_write_cannot_change_the_rows(change):
    buffer, refusals = in_use("packed"), []

    def try_to_change(place):
        if place[0].endswith("table.py"):
            with pytest.raises(RuntimeError, match="signal handler") as refusal:
                change(buffer)
            refusals.append(refusal)

    traced(lambda: buffer.extend(KINDS["packed"].rows(3, 16)), try_to_change)
    assert refusals
    assert sorted(buffer[:]["x"].tolist()) == list(range(7, 19))


def test_no_kernel_makes_an_array_for_python():
    """That runs Python code, where numba would turn a Ctrl-C into a SystemError."""
    for kind in KINDS:
        behaviour(in_use(kind), kind)
    modules = [module for name, module in sys.modules.items() if name.startswith("rbpipe.")]
    kernels = [k for m in modules for k in vars(m).values() if hasattr(k, "nopython_signatures")]
    results = {str(each.return_type) for k in kernels for each in k.nopython_signatures}
    assert "none" in results
    assert not [result for result in results if "array" in result.lower()]
