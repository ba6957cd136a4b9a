"""The built-in views. Each computes fields from neighbouring rows when a batch is read."""

from rbpipe.sampling.views.frames import FrameStack
from rbpipe.sampling.views.goal import Goal
from rbpipe.sampling.views.hindsight import Hindsight
from rbpipe.sampling.views.jagged import Jagged
from rbpipe.sampling.views.nstep import NStep
from rbpipe.sampling.views.returns import ReturnToGo
from rbpipe.sampling.views.select import Select
from rbpipe.sampling.views.timestep import Timestep
from rbpipe.sampling.views.window import Window

__all__ = [
    "FrameStack",
    "Goal",
    "Hindsight",
    "Jagged",
    "NStep",
    "ReturnToGo",
    "Select",
    "Timestep",
    "Window",
]
