"""Running compiled code eagerly for a while, on all threads, without touching its compiled graphs."""

from functools import partial

import torch

from .patching import SharedContext

force_eager = SharedContext(lambda: partial(torch.compiler.set_stance("force_eager").__exit__, None, None, None))
