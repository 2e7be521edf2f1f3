"""What an interception asks of a recorder."""

from collections.abc import Callable
from typing import Any, Protocol


class Listener(Protocol):
    """What is done with each call."""

    def call_function(self, function: Callable[..., Any], args: tuple[Any, ...], kwargs: dict[str, Any]) -> Any:
        """Make a call of one of torch's functions."""

    def call_whole(self, real_call: Callable[[], Any], function: Any, args: Any, kwargs: Any) -> Any:
        """Make ``real_call``, which a replay repeats as ``function(*args, **kwargs)``, unless that is None."""
