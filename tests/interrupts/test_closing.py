import signal
import threading

import rbpipe
from tests.support import eventually, filled, leftovers, numbered


def test_a_handler_can_close_a_buffer_whose_thread_waits_for_the_interrupted_calls_lock():
    staged, may_go_on, is_armed = [], threading.Event(), threading.Event()

    def stage(batch):
        staged.append(batch)
        if len(staged) == 2:
            may_go_on.wait()
        return batch

    class Interrupted(rbpipe.RandomSampler):
        def added(self, rows, ids):
            if is_armed.is_set():
                may_go_on.set()
                threading.Event().wait(0.05)  # the thread goes on to gather the third batch
                signal.raise_signal(signal.SIGUSR1)

    buffer = filled(
        numbered(9), 20, batch_size=2, prefetch=3, sampler=Interrupted(), transform=stage
    )
    buffer.sample()
    buffer.extend(numbered(2))
    is_armed.set()
    before = signal.signal(signal.SIGUSR1, lambda *_: buffer.close())
    try:
        buffer.state_dict()
    finally:
        signal.signal(signal.SIGUSR1, before)
    eventually(lambda: not leftovers())
    assert len(buffer) == 0
