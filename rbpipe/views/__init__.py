"""What a batch shows: views, which read neighbouring rows, and the reader that copies them."""

from rbpipe.views.frame_stack import FrameStack
from rbpipe.views.goal import Goal
from rbpipe.views.hindsight import Hindsight
from rbpipe.views.jagged import Jagged
from rbpipe.views.nstep import NStep
from rbpipe.views.returns import ReturnToGo
from rbpipe.views.select import Select
from rbpipe.views.timestep import Timestep
from rbpipe.views.window import Window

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
