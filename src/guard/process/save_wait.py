"""Judging, from a series of looks at a run's files, whether a stop should wait for a save."""

import math
import os
import re
from collections.abc import Sequence
from typing import NamedTuple

from guard.checkpoints.names import final_name, is_checkpoint_folder
from guard.process.streams import Streams, kind_of

LONGEST_SAVE_S = 600.0  # the longest wait for a save, before the signal and again after the grace
_IDLE_S = 5.0  # an open file that has not changed for this long is not waited for
_SLOW_SAVE_S = 10.0
_UNFINISHED_GAP_S = 15.0  # for the next file of a save that the tracker knows to lack one
_SLOWEST_BYTES_PER_S = 1 << 20
_GAP_SHARE = 0.75
_STREAM_S = 1.0  # the files that a stream opens later than this into a wait are not waited for

_WHOLE_NAME = re.compile(
    r"(?:(?:last|latest|best|ckpt|chkpt|checkpoint|snapshot|epoch|step|iter)[-_=.\d]*)+\.\w+"
)


class Patience(NamedTuple):
    """How long a stop waits for a save."""

    gap_s: float  # for its next file
    short_gap_s: float  # the same, where all files are named as whole checkpoints, like `last.pt`
    total_s: float  # to which a second is added for each MiB written


BEFORE_KILL = Patience(gap_s=5.0, short_gap_s=5.0, total_s=LONGEST_SAVE_S)


def before_signal(grace_s: float) -> Patience:
    """Shorter than before a kill, since a run that is past a limit goes on meanwhile."""
    return Patience(gap_s=3.0, short_gap_s=0.5, total_s=max(grace_s, _SLOW_SAVE_S))


class FileState(NamedTuple):
    size_bytes: int
    modified_s: float  # since the epoch


class Look(NamedTuple):
    """The files that are named like parts of a save, at one moment."""

    writers: dict[str, int]  # a pid for each file that the tree has open for writing
    files: dict[str, FileState]  # those, and any that a search found
    epoch_s: float


class SaveWait:
    """One wait for a save to end. Times are those of a `RunningClock`.

    A save is under way while one of its files is open and changing, and for a gap after that, as
    another file may follow. A trainer that saves more often than that shows itself by writing the
    same kind of file again. Its save is then taken to end at the longest of its gaps.

    A file still open when patience ends is a log, such as `preds.h5`. It goes into `logs`, which
    the waits of one stop share. The files of a stream are no save: see `Streams`. No gap follows
    them, and only those that are open at first are waited for.
    """

    def __init__(
        self, now_s: float, patience: Patience, logs: set[str], patterns: Sequence[str] = ()
    ) -> None:
        self.began_s, self._patience, self._logs = now_s, patience, logs
        self._gap_s = patience.gap_s
        self._folders: set[str] = set()  # of the files of the present save
        self._files: dict[str, FileState] | None = None
        self._changed_s = -math.inf
        self._kinds: set[str] = set()  # of the files of the present save
        self._repeats = 0
        self._longest_gap_s = 0.0
        self._written_bytes = 0
        self.writers: dict[str, int] = {}
        self.has_seen_writing = False
        self._streams = Streams(patterns)
        self._stream_found_s = now_s
        self._open_in_streams: dict[str, tuple[FileState | None, float]] = {}  # and since when

    def look_back(self, look: Look, paused_s: float, cpu_share: float) -> None:
        """Take the newest file for the start of a gap. Call it before the first `observe`.

        The tree has lately been paused for `paused_s`, and gets `cpu_share` of what it asks for.
        """
        self._begin_gap(self._without_streams(look), self.began_s, paused_s, cpu_share)

    def _begin_gap(self, look: Look, now_s: float, paused_s: float, cpu_share: float) -> None:
        if closed := look.files.keys() - look.writers.keys():
            newest = max(closed, key=lambda path: look.files[path].modified_s)
            age_s = max(0.0, look.epoch_s - look.files[newest].modified_s - paused_s) * cpu_share
            if age_s < self._gap_s:
                self._changed_s, self._kinds = now_s - age_s, {kind_of(newest)}
                self._folders.add(os.path.dirname(newest))

    def observe(self, look: Look, now_s: float) -> None:
        self._logs.intersection_update(look.writers)
        known_streams, whole_look = self._streams.count, look
        look = self._without_streams(look)
        if self._streams.count > known_streams and self._files is not None:
            # What was taken for a save may have been the stream's first files.
            self._stream_found_s, self._changed_s = now_s, -math.inf
            self._files, self._kinds, self._folders, self.writers = None, set(), set(), {}
            self._begin_gap(look, now_s, paused_s=0.0, cpu_share=1.0)
        self._follow_streams(whole_look, now_s)
        writers = {path: pid for path, pid in look.writers.items() if path not in self._logs}
        if self._files is None:
            self._files = dict(look.files)
            self._kinds.update(map(kind_of, writers))
            self._folders.update(map(os.path.dirname, writers))
        for path, state in sorted(look.files.items(), key=lambda item: item[1].modified_s):
            before, self._files[path] = self._files.get(path), state
            # A search has a budget, so it may come late upon a file that is old.
            is_recent = before is not None or look.epoch_s - state.modified_s < _IDLE_S
            if state != before and is_recent and path not in self._logs:
                self._on_change(path, before, state, now_s)
        if writers.keys() != self.writers.keys():
            self._changed_s, self.has_seen_writing = now_s, True
        self.writers = writers

    def is_under_way(self, now_s: float, *, is_unfinished: bool = False) -> bool:
        """`is_unfinished` is the tracker's word that a save has begun and lacks a part."""
        total_s = _SLOW_SAVE_S if self._repeats else self._patience.total_s
        allowed_s = min(LONGEST_SAVE_S, total_s + self._written_bytes / _SLOWEST_BYTES_PER_S)
        if now_s - self.began_s >= allowed_s:
            self._logs.update(() if self._repeats else self.writers)
            return False
        if any(now_s - since_s < _IDLE_S for _, since_s in self._open_in_streams.values()):
            return True
        if self.writers:
            return now_s - self._changed_s < _IDLE_S
        if is_unfinished and not (self._repeats or self._logs or self._streams.count):
            return now_s - max(self._changed_s, self.began_s) < _UNFINISHED_GAP_S
        quiet_s = now_s - self._changed_s
        return quiet_s < self._gap_s and (quiet_s < self._patience.short_gap_s or self._has_parts())

    def _without_streams(self, look: Look) -> Look:
        for path, state in look.files.items():
            if look.epoch_s - state.modified_s < LONGEST_SAVE_S:
                self._streams.add(path)
        writers = {path: pid for path, pid in look.writers.items() if path not in self._streams}
        files = {path: state for path, state in look.files.items() if path not in self._streams}
        return Look(writers, files, look.epoch_s)

    def _follow_streams(self, look: Look, now_s: float) -> None:
        is_early = self._files is None or now_s - self._stream_found_s < _STREAM_S
        earlier, self._open_in_streams = self._open_in_streams, {}
        for path in look.writers:
            if path in earlier or (is_early and path in self._streams):
                state = look.files.get(path)
                is_idle = path in earlier and earlier[path][0] == state
                self._open_in_streams[path] = earlier[path] if is_idle else (state, now_s)

    def _has_parts(self) -> bool:
        """Whether any file in the save's folders may be only a part of a checkpoint."""
        return any(
            is_checkpoint_folder(os.path.basename(folder))
            or not _WHOLE_NAME.fullmatch(final_name(name).lower())
            for folder, name in map(os.path.split, self._files or ())
            if folder in self._folders
        )

    def _on_change(self, path: str, old: FileState | None, new: FileState, now_s: float) -> None:
        is_begun = old is None or new.size_bytes < old.size_bytes or path not in self.writers
        if self._kinds and not self.writers:
            self._longest_gap_s = max(self._longest_gap_s, now_s - self._changed_s)
        if is_begun and kind_of(path) in self._kinds:
            share = _GAP_SHARE if len(self._kinds) > 1 else 0.0  # a save of one file has no gap
            self._gap_s = share * min(self._gap_s, self._longest_gap_s)
            self._kinds, self._longest_gap_s = set(), 0.0
            self._repeats += 1
        if self._repeats < 2:
            self._written_bytes += new.size_bytes - (0 if is_begun or not old else old.size_bytes)
        self._kinds.add(kind_of(path))
        self._folders.add(os.path.dirname(path))
        self._changed_s, self.has_seen_writing = now_s, True
