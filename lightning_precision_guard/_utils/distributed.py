"""The ranks of a job, and how they communicate during a check.

Each message carries a tag that says where its sender is. A rank that fails anywhere sends one last message. So every
rank's next exchange is always answered, and all ranks leave a failed check at the same exchange.
"""

import hashlib
import pickle
import time
from collections.abc import Iterator
from contextlib import contextmanager
from typing import Any, NamedTuple

import torch
import torch.distributed as dist

from .errors import (
    NoRoom,
    NotFinite,
    NotRestored,
    UnsafeToReplay,
    explain_failure,
    is_cuda_error,
    is_out_of_memory,
    log,
)
from .torch_private import collective_device, default_store

_FAILED = "failed"
_PATIENT_SECONDS = 10.0
_HOPEFUL_SECONDS = 3.0
_BRIEF_SECONDS = 0.05
_MISSES_BEFORE_BRIEF = 2


class Aborted(Exception):
    """The error that every rank raises when the work has failed on any rank."""

    def __init__(self, reason: str, out_of_memory: bool = False, is_harmless: bool = True) -> None:
        super().__init__(reason)
        self.reason = reason
        self.out_of_memory = out_of_memory
        self.is_harmless = is_harmless

    @property
    def is_from_user_code(self) -> bool:
        return not isinstance(self.__cause__, UnsafeToReplay)


class _Failure(NamedTuple):
    """What a rank that has failed tells the others."""

    reason: str
    out_of_memory: bool
    is_harmless: bool

    @staticmethod
    def of(error: Exception) -> "_Failure":
        if is_cuda_error(error):
            return _Failure(explain_failure(error), out_of_memory=False, is_harmless=False)
        is_harmless = not isinstance(error, (NotFinite, NotRestored))
        out_of_memory = is_out_of_memory(error) or isinstance(error, NoRoom)
        return _Failure(explain_failure(error), out_of_memory, is_harmless)


class _Message(NamedTuple):
    """What one rank sends in an exchange."""

    tag: object
    payload: Any


def _is_same_on_all_ranks(message: _Message) -> bool:
    digest = int.from_bytes(hashlib.blake2b(pickle.dumps(message), digest_size=7).digest(), "big")
    extremes = torch.tensor([digest, -digest], device=collective_device())
    dist.all_reduce(extremes, dist.ReduceOp.MAX)
    return extremes.tolist() == [digest, -digest]


def _reason_to_abort(messages: list[_Message], tag: object) -> Aborted | None:
    """Return the error for an exchange in which a rank has failed or is not at ``tag``, or else None."""
    failures: dict[int, _Failure] = {
        rank: message.payload for rank, message in enumerate(messages) if message.tag == _FAILED
    }
    if failures:
        harmful_ranks = [rank for rank, failure in failures.items() if not failure.is_harmless]
        rank = min(harmful_ranks or failures)
        failure = failures[rank]
        where = "" if len(failures) == len(messages) else f"on rank {rank}, "
        return Aborted(where + failure.reason, failure.out_of_memory, failure.is_harmless)
    if any(message.tag != tag for message in messages):
        return Aborted("the ranks' replays did not communicate in the same way")
    return None


class RankGroup:
    """The ranks that take part in a check.

    Args:
        rank: This process's rank in the job.
        world_size: The job's size.
        alone: Act as a group of one, for work that the other ranks take no part in.
    """

    _exchanges = 0
    """The number of exchanges so far. It is equal on all ranks, so it keeps barrier keys apart from earlier ones."""

    def __init__(self, rank: int = 0, world_size: int = 1, alone: bool = False) -> None:
        self.rank = rank
        self.world_size = world_size
        self.in_process_group = dist.is_available() and dist.is_initialized()
        self.is_distributed = world_size > 1 and self.in_process_group and not alone
        self._aborted: Aborted | None = None
        self._syncs_errors = False
        self._missed_barriers = {True: 0, False: 0}
        """How many barriers in a row some rank has missed, for the patient ones and for the others."""

    @property
    def is_only_rank(self) -> bool:
        """Whether the process group has no other rank."""
        return self.in_process_group and dist.get_world_size() == 1

    def local(self) -> "RankGroup":
        """Return a group of this rank alone."""
        return RankGroup(self.rank, self.world_size, alone=True) if self.is_distributed else self

    def all_gather(self, tag: object, payload: Any = None) -> list[Any]:
        """Return every rank's payload. Raise :class:`Aborted` on all ranks unless all are at the same ``tag``."""
        if not self.is_distributed:
            return [payload]
        if self._aborted is None or not self._syncs_errors:
            messages = self._exchange(_Message(tag, payload))
            aborted = _reason_to_abort(messages, tag)
            if aborted is None:
                return [message.payload for message in messages]
            self._aborted = aborted
        raise self._aborted

    def _exchange(self, message: _Message) -> list[_Message]:
        """Send a message to all ranks, and return the message of each.

        Nearly always all ranks send the same. Then a few bytes show that, however many ranks there are.
        """
        RankGroup._exchanges += 1
        received = [message] * self.world_size
        with torch.inference_mode(False):
            if not _is_same_on_all_ranks(message):
                dist.all_gather_object(received, message)
        return received

    def any(self, question: str, answer: object) -> bool:
        """Return whether ``answer`` is true on any rank. ``question`` is the tag of the exchange."""
        return any(self.all_gather(question, bool(answer)))

    @contextmanager
    def sync_errors(self) -> Iterator[None]:
        """Turn an exception on any rank into :class:`Aborted` on all. These blocks do not nest."""
        self._aborted = None
        self._syncs_errors = True
        try:
            try:
                yield
                self.all_gather("done")
            except Exception as error:
                log.debug("A replay failed.", exc_info=error)
                failure = _Failure.of(error)
                self.all_gather(_FAILED, failure)
                raise Aborted(*failure) from error
        finally:
            self._aborted = None
            self._syncs_errors = False

    def try_barrier(self, name: str, patient: bool = False) -> bool:
        """Wait briefly for all ranks, and return whether they all arrived.

        Unlike a collective, it is safe in code that only some ranks run.

        Args:
            name: The same name on all ranks.
            patient: Wait longer, as all ranks are expected.
        """
        if not self.is_distributed:
            return True
        store = default_store()
        key = _key(name)
        if store.add(f"{key}/arrived", 1) == self.world_size:
            return _settle(key, "all") == "all"
        missed = self._missed_barriers[patient]
        seconds = _PATIENT_SECONDS if patient else _HOPEFUL_SECONDS
        if missed >= _MISSES_BEFORE_BRIEF:
            seconds = _BRIEF_SECONDS
        deadline = time.monotonic() + seconds
        while time.monotonic() < deadline and not store.check([key]):
            time.sleep(0.002)
        met = _settle(key, "some") == "all"
        self._missed_barriers[patient] = 0 if met else missed + 1
        return met

    def claim_once(self, name: str) -> bool:
        """Return True for only the first claim of ``name``, on any rank, between two exchanges. It waits for no one.

        A group of one rank always gets True.
        """
        if not self.is_distributed:
            return True
        claims: int = default_store().add(_key(name), 1)
        return claims == 1


def _settle(key: str, answer: str) -> str:
    """Propose an answer for a barrier, and return the one that counts.

    The first write wins, so a rank that gives up and one that arrives late reach the same answer.
    """
    first_answer: bytes = default_store().compare_set(key, "", answer)
    return first_answer.decode()


def _key(name: str) -> str:
    return f"precision_guard/{RankGroup._exchanges}/{name}"
