"""Awaits futures on an asyncio event loop."""

from __future__ import annotations

import asyncio
import itertools
from collections.abc import Generator
from typing import Any
from weakref import WeakKeyDictionary

from ._native import Future, Notifier, Tensor


class _Waiters:
    """The tasks of one event loop that await futures. One wake-up serves all that are done."""

    def __init__(self, loop: asyncio.AbstractEventLoop) -> None:
        self.notifier = Notifier()
        self.tokens = itertools.count()
        self.waiting: dict[int, asyncio.Future[None]] = {}
        loop.add_reader(self.notifier.fileno(), self.wake)

    def wake(self) -> None:
        for token in self.notifier.take():
            waiter = self.waiting.pop(token, None)
            if waiter is not None and not waiter.done():
                waiter.set_result(None)


_of_loops: WeakKeyDictionary[asyncio.AbstractEventLoop, _Waiters] = WeakKeyDictionary()


def _waiter_for(future: Future[Any]) -> asyncio.Future[None]:
    loop = asyncio.get_running_loop()
    waiters = _of_loops.get(loop)
    if waiters is None:
        # A waiter keeps its loop alive, also one that was closed before its future was done.
        for reference in _of_loops.keyrefs():
            if (other := reference()) is not None and other.is_closed():
                _of_loops.pop(other, None)
        waiters = _of_loops[loop] = _Waiters(loop)
    token = next(waiters.tokens)
    waiter = waiters.waiting[token] = loop.create_future()
    future._notify(waiters.notifier, token)
    return waiter


def step(future: Future[Any]) -> object:
    """What an asyncio task that runs `future` as its coroutine is to wait for."""
    return next(_waiter_for(future).__await__())


def wait(future: Future[Any], tensor: Tensor | None) -> Generator[Any, None, Any]:
    """Ends with `future`'s result, or with `tensor` if that is given."""
    if not future.done():
        try:
            yield from _waiter_for(future).__await__()
        except asyncio.CancelledError:
            future.cancel()
            raise
    result = future.wait()
    return result if tensor is None else tensor
