"""A signal that arrives inside a call on a buffer has its handler run after that call."""

import signal
import sys
import threading

import pytest

import rbpipe
from rbpipe import LazyTensorStorage, ReplayBuffer
from rbpipe.checkpoint import targets
from tests.interrupts.cases import KINDS, behaviour, in_use
from tests.support import filled, numbered


@pytest.fixture(autouse=True)
def _own_handlers():
    usual = {number: signal.getsignal(number) for number in (signal.SIGINT, signal.SIGTERM)}
    signal.signal(signal.SIGINT, signal.default_int_handler)
    yield
    for number, handler in usual.items():
        signal.signal(number, handler)


def doing_in_each_write(action):
    class Meddling(rbpipe.Retention):
        def uses(self, new):
            action()
            return 1

    return ReplayBuffer(storage=LazyTensorStorage(9), retention=Meddling())


def raising(*numbers):
    return lambda: [signal.raise_signal(number) for number in numbers]


def test_a_handler_sees_the_whole_write_and_may_change_the_buffer():
    buffer, seen = doing_in_each_write(raising(signal.SIGTERM)), []

    def handler(*_):
        seen.append(len(buffer))
        buffer.empty()

    signal.signal(signal.SIGTERM, handler)
    buffer.extend(numbered(3))
    assert (seen, len(buffer)) == ([3], 0)
    assert signal.getsignal(signal.SIGTERM) is handler
    assert signal.getsignal(signal.SIGINT) is signal.default_int_handler


def test_ctrl_c_comes_after_the_write_and_loses_no_other_signal():
    buffer, seen = doing_in_each_write(raising(signal.SIGINT, signal.SIGTERM)), []
    signal.signal(signal.SIGTERM, lambda *_: seen.append(len(buffer)))
    with pytest.raises(KeyboardInterrupt):
        buffer.extend(numbered(3))
    assert seen == [3]


def test_a_second_ctrl_c_does_not_wait():
    buffer = doing_in_each_write(raising(signal.SIGINT, signal.SIGINT))
    with pytest.raises(KeyboardInterrupt):
        buffer.extend(numbered(3))
    assert len(buffer) == 0


def test_ctrl_c_ends_a_wait():
    buffer = ReplayBuffer(storage=LazyTensorStorage(9), sampler=rbpipe.QueueSampler())
    main = threading.main_thread().ident
    threading.Timer(0.05, signal.pthread_kill, (main, signal.SIGINT)).start()
    with pytest.raises(KeyboardInterrupt):
        buffer.sample(1)


def signal_as_a_save_begins(monkeypatch, number):
    def once(*arguments):
        monkeypatch.setattr(targets, "target", usual)
        signal.raise_signal(number)
        return usual(*arguments)

    usual = targets.target
    monkeypatch.setattr(targets, "target", once)


def test_ctrl_c_stops_a_save_and_leaves_the_old_checkpoint(tmp_path, monkeypatch):
    buffer = filled(numbered(9))
    buffer.dumps(tmp_path)
    buffer.extend(numbered(9, 50))
    signal_as_a_save_begins(monkeypatch, signal.SIGINT)
    with pytest.raises(KeyboardInterrupt):
        buffer.dumps(tmp_path)
    buffer.loads(tmp_path)
    assert buffer[0]["x"] == 0


def test_a_handlers_save_comes_after_the_save_that_it_interrupted(tmp_path, monkeypatch):
    buffer = filled(numbered(9))
    signal.signal(
        signal.SIGTERM, lambda *_: (buffer.extend(numbered(9, 50)), buffer.dumps(tmp_path))
    )
    signal_as_a_save_begins(monkeypatch, signal.SIGTERM)
    buffer.dumps(tmp_path)
    buffer.loads(tmp_path)
    assert buffer[0]["x"] == 50


@pytest.mark.parametrize("name", ["extend", "empty", "load_state_dict", "dumps"])
def test_a_rule_cannot_change_or_save_the_buffer_that_is_calling_it(name, tmp_path):
    buffer = doing_in_each_write(lambda: getattr(buffer, name)(*arguments.get(name, ())))
    arguments = {
        "extend": [numbered(1)],
        "load_state_dict": [buffer.state_dict()],
        "dumps": [tmp_path],
    }
    with pytest.raises(RuntimeError, match="inside a call on this buffer"):
        buffer.extend(numbered(3))
    assert len(buffer) == 0


@pytest.mark.filterwarnings("ignore:share_next")
def test_no_kernel_makes_an_array_for_python():
    """That runs Python code, where numba would turn a Ctrl-C into a SystemError."""
    for kind in KINDS:
        behaviour(in_use(kind), kind)
    modules = [module for name, module in sys.modules.items() if name.startswith("rbpipe.")]
    kernels = [k for m in modules for k in vars(m).values() if hasattr(k, "nopython_signatures")]
    results = {str(each.return_type) for k in kernels for each in k.nopython_signatures}
    assert "none" in results
    assert not [result for result in results if "array" in result.lower()]
