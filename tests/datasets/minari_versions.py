"""Where the supported releases of Minari differ."""

import minari
from packaging.version import Version

FORCES_JPEG = Version(minari.__version__) < Version("0.5.4")
SPLITS_LONG_EPISODES = Version(minari.__version__) < Version("0.6")
