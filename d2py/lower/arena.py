"""Packing a run's intermediate tensors into one block of memory."""

from collections.abc import Sequence

from d2py.lower.views import Storage

LINE = 64  # bytes: a cache line, and the alignment that TVM assumes


def plan_arena(steps: Sequence[Sequence[Storage]]) -> tuple[dict[Storage, int], int]:
    """The offset of each storage, given those that each step touches, and the arena's size.

    The largest go first, each to the lowest gap that is free for as long as it lives.
    """
    lives: dict[Storage, tuple[int, int]] = {}
    for time, storages in enumerate(steps):
        for storage in storages:
            if storage.in_arena:
                lives[storage] = lives.get(storage, (time,))[0], time
    placed: list[tuple[int, int, Storage]] = []
    for storage in sorted(lives, key=lambda storage: -storage.bytes):
        (birth, death), size, offset = lives[storage], -(-storage.bytes // LINE) * LINE, 0
        for start, end, other in placed:
            if lives[other][0] <= death and birth <= lives[other][1]:
                if offset + size <= start:
                    break
                offset = max(offset, end)
        placed.append((offset, offset + size, storage))
        placed.sort(key=lambda entry: entry[0])
    # An 8-bit kernel reads whole words, so up to three bytes past a tensor's end.
    size = max((end for _, end, _ in placed), default=0) + LINE
    return {storage: start for start, _, storage in placed}, size
