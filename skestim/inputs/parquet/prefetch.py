"""Run an iterator ahead of its reader, in a thread."""

from collections import deque
from collections.abc import Generator, Iterator
from concurrent.futures import ThreadPoolExecutor
from typing import TypeVar

_Item = TypeVar("_Item")


def prefetched(items: Iterator[_Item], ahead: int) -> Generator[_Item, None, None]:
    """Yield `items`, with up to `ahead` more being made. The thread ends with the generator."""
    if not ahead:
        yield from items
        return
    pool = ThreadPoolExecutor(1, thread_name_prefix="skestim-prefetch")
    try:
        pending = deque(pool.submit(next, items, None) for _ in range(ahead))
        while (item := pending.popleft().result()) is not None:
            pending.append(pool.submit(next, items, None))
            yield item
    finally:
        pool.shutdown(cancel_futures=True)
