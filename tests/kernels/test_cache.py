import os
import shutil
import subprocess
import sys
from pathlib import Path

import rbpipe

PROGRAM = """
import numpy as np
from rbpipe.kernels.orders import draw_uniform
clock, ids = np.array([[1000, 0, 0, 0, 0]]), np.empty(8, np.int64)
draw_uniform(clock, 0, 0, ids)
print(bool(draw_uniform.stats.cache_hits), ids.tolist())
"""


def test_an_upgrade_runs_no_kernel_that_inlined_the_old_code(tmp_path):
    def run():
        environment = {name: value for name, value in os.environ.items() if "NUMBA" not in name}
        command = [sys.executable, "-c", PROGRAM]
        return subprocess.check_output(command, cwd=tmp_path, env=environment, text=True).strip()

    package = tmp_path / "rbpipe"
    shutil.copytree(
        Path(rbpipe.__file__).parent, package, ignore=shutil.ignore_patterns("__pycache__")
    )
    first = run()
    assert run() == first.replace("False", "True") != first
    inlined = package / "kernels" / "random.py"
    inlined.write_text(inlined.read_text().replace("* 2.0**-53", "* 0.0"))
    assert run() == f"False {[0] * 8}"


INTERRUPTED = """
import signal, sys
from numba.core import event
from rbpipe import LazyTensorStorage, PrioritizedSampler, ReplayBuffer

class Interrupting(event.Listener):
    def on_start(self, _):
        if armed:
            armed.clear()
            signal.raise_signal(signal.SIGINT)

    def on_end(self, _):
        pass

def handler(*_):
    frame = sys._getframe()
    while frame:
        assert frame.f_code.co_name != "compile", "The handler ran inside numba."
        frame = frame.f_back
    raise KeyboardInterrupt

signal.signal(signal.SIGINT, handler)
buffer = ReplayBuffer(storage=LazyTensorStorage(9), sampler=PrioritizedSampler(), seed=0)
buffer.extend({"x": [0, 1]})
armed = [True]
event.register("numba:compiler_lock", Interrupting())
try:
    buffer.update_priority([0, 1], [0.0, 1.0])
except KeyboardInterrupt:
    buffer.update_priority([0, 1], [0.0, 1.0])
    print(buffer.sample(4)["x"].tolist())
"""


def test_a_ctrl_c_waits_until_a_kernel_is_compiled_or_loaded():
    output = subprocess.check_output([sys.executable, "-c", INTERRUPTED], text=True)
    assert output.strip() == "[1, 1, 1, 1]"
