"""Keeping many requests in flight, and handing their results back in order."""

from collections import deque
from collections.abc import Callable, Iterable, Iterator, Sized
from concurrent.futures import Future, ThreadPoolExecutor
from itertools import islice
from queue import SimpleQueue
from typing import TypeVar

Item = TypeVar("Item")
Result = TypeVar("Result")

# A stream may be endless, and its reader may stop at any result. So no more than this many times
# the width are sent beyond a slow one.
_LOOKAHEAD = 16


def in_order(
    send: Callable[[Item], Result],
    items: Iterable[Item],
    width: int,
    before: Callable[[Item], None],
) -> Iterator[Result]:
    """`map(send, items)`, `width` at a time. A slow one holds up only its own place.

    `before` is called on each item in the reader's own thread.
    """
    waiting = iter(items)
    most = len(items) if isinstance(items, Sized) else _LOOKAHEAD * width
    pool = ThreadPoolExecutor(width)
    sent: deque[Future[Result]] = deque()
    running: set[Future[Result]] = set()
    finished: SimpleQueue[Future[Result]] = SimpleQueue()
    try:
        while True:
            while not finished.empty():
                running.remove(finished.get())
            for item in islice(waiting, min(width - len(running), most - len(sent))):
                before(item)
                sent.append(future := pool.submit(send, item))
                running.add(future)
                future.add_done_callback(finished.put)
            if not sent:
                return
            if sent[0] in running:
                running.remove(finished.get())
            if sent[0] not in running:
                yield sent.popleft().result()
    finally:
        pool.shutdown(wait=False, cancel_futures=True)
