"""The guard of this process's watched functions. The first call of one imports this module."""

import os

from ..._adapters.loop.watched_calls import WatchedCalls
from .. import VARIABLE
from ..run.variable import options_in

watched_calls = WatchedCalls(options_in(os.environ.get(VARIABLE, "")))
