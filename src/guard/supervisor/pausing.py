"""A pause: freezing the tree, saying so, and counting the time."""

import time

from guard.core.units import format_duration
from guard.runs.records import Reason, State
from guard.supervisor.journal import Journal
from guard.supervisor.terminal import Terminal
from guard.supervisor.tree import Tree

_REPRIEVE_S = 5.0
_REFREEZE_EVERY_S = 1.0  # in case someone else continues a process


class Pause:
    def __init__(self, tree: Tree, terminal: Terminal, journal: Journal) -> None:
        self._tree, self._terminal, self._journal = tree, terminal, journal
        self._frozen_at_s: float | None = None
        self._began_s = self._accounted_s = self._awake_until_s = 0.0
        self.cause: Reason | None = None

    @property
    def frozen(self) -> bool:
        return self._frozen_at_s is not None

    @property
    def reprieved(self) -> bool:
        return time.monotonic() < self._awake_until_s

    def set_frozen(self, frozen: bool) -> None:
        now_s = time.monotonic()
        if not frozen:
            if self.frozen:
                self._tree.thaw()
            self._frozen_at_s = None
        elif self._frozen_at_s is None or now_s - self._frozen_at_s >= _REFREEZE_EVERY_S:
            self._tree.freeze()
            self._frozen_at_s = now_s
            self._terminal.reclaim(now=True)  # a frozen child cannot pass on a Ctrl-C

    def reprieve(self) -> None:
        """Let the tree run for a moment, so that it can answer a Ctrl-C."""
        self._awake_until_s = time.monotonic() + _REPRIEVE_S

    def end_reprieve(self) -> None:
        self._awake_until_s = 0.0

    def account(self) -> None:
        """Bring the time spent paused up to now."""
        now_s = time.monotonic()
        if self.cause:
            self._journal.paused_s += now_s - self._accounted_s
        self._accounted_s = now_s

    def hand_over(self) -> None:
        """A stop has begun, and from here on it decides what runs."""
        self.account()
        self.cause = self._frozen_at_s = None

    def announce(self, cause: Reason | None, state: State) -> None:
        """Record the foremost cause of the pause, or that it is over."""
        if cause == self.cause:
            return
        self.account()
        journal, was_paused, self.cause = self._journal, self.cause is not None, cause
        if cause is None:
            message = f"resumed after {format_duration(time.monotonic() - self._began_s)}"
            journal.change_state("running", None)
            journal.event("resumed", message)
            journal.voice.mention(f"{message}.")
            return
        if not was_paused:
            self._began_s = time.monotonic()
        journal.change_state(state, cause)
        journal.event(state, cause.message, cause.kind)
        if cause.advice:
            journal.voice.say(f"{state}: {cause.message}. {cause.advice}")
