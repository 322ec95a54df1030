"""Many frames through a detector, side by side and yet in order."""

from collections import deque
from collections.abc import Callable, Generator, Iterable, Iterator
from concurrent.futures import Future, ThreadPoolExecutor
from contextlib import closing
from pathlib import Path
from threading import Semaphore
from typing import Any

import numpy as np
from tqdm import tqdm

from d2py.data import Frame, read_photo
from d2py.data.frames import Source, count_frames, is_video, video_frames
from d2py.runtime.threads import limit_threads
from d2py.vision.boxes import Detections

Result = tuple[Frame, Detections]
_MOST_LANES = 8  # beyond these, the lanes would mostly wait for Python's lock


def stream(
    detect: Callable[[list[np.ndarray], Semaphore], list[Detections]],
    sources: Iterable[Source],
    threads: int,
    batch: int,
    progress: bool,
) -> Generator[Result, None, None]:
    """Each frame and its detections. `detect` gets `batch` images at a time, in several lanes.

    One frame on each thread is faster than all threads on one frame: no thread waits for another
    at the end of a layer, or is idle while a photo is read or an output decoded. One more worker
    than lanes does such work meanwhile; `detect` holds the semaphore while its model runs.
    """
    lanes = min(threads, _MOST_LANES)
    turn = Semaphore(lanes)
    total = sum(map(count_frames, sources)) if progress and isinstance(sources, list) else None
    pool = ThreadPoolExecutor(lanes + 1, "d2py-stream", limit_threads, (threads // lanes,))
    pending: deque[Future[list[Result | Exception]]] = deque()

    def work(group: list[Any]) -> list[Result | Exception]:
        frames, errors = [], []
        try:
            for item in group:
                frames.append(_read(item))
        except Exception as error:
            errors.append(error)
        return [*zip(frames, detect([frame.image for frame in frames], turn)), *errors]

    def finished() -> Iterator[Result]:
        for result in pending.popleft().result():
            if isinstance(result, Exception):
                raise result
            bar.update()
            yield result

    bar = tqdm(total=total, disable=not progress, unit=" frames", leave=False)
    try:
        with closing(_groups(sources, batch)) as groups:
            for group in groups:
                pending.append(pool.submit(work, group))
                while pending and (pending[0].done() or len(pending) > 2 * lanes):
                    yield from finished()
        while pending:
            yield from finished()
    finally:
        pool.shutdown(cancel_futures=True)
        bar.close()


def _groups(sources: Iterable[Any], size: int) -> Generator[list[Any], None, None]:
    """Lists of videos' frames and unread photos. An error joins them, to be raised in its turn."""
    group: list[Any] = []
    try:
        for source in sources:
            for item in video_frames(source) if is_video(source) else [_unshared(source)]:
                group.append(item)
                if len(group) == size:
                    yield group
                    group = []
    except Exception as error:
        group.append(error)
    if group:
        yield group


def _unshared(photo: Any) -> Any:
    """A caller's iterator may close its file, or fill its array again, before a lane gets to it."""
    return photo if isinstance(photo, Path | bytes) else Frame(None, None, read_photo(photo).copy())


def _read(item: Any) -> Frame:
    if isinstance(item, Exception):
        raise item
    if isinstance(item, Frame):
        return item
    return Frame(item if isinstance(item, Path) else None, None, read_photo(item))
