"""Sending a message through apprise. No error here quotes a URL, or anything that apprise says."""

import threading
import time
from typing import TYPE_CHECKING, Literal, NamedTuple

from guard.core.errors import GuardError

if TYPE_CHECKING:
    from apprise import NotifyBase

_TIMEOUT_S = 15.0  # apprise's own, of 4 s, starts again with each byte that a server sends


class Notification(NamedTuple):
    title: str
    lines: list[str]
    level: Literal["success", "warning", "failure"]  # apprise's, for a service's colour or icon


def services_for(urls: list[str]) -> "list[NotifyBase]":
    """Raises GuardError if apprise is missing, or does not accept a URL."""
    try:
        from apprise import Apprise
    except ImportError as error:
        raise GuardError(
            f"--notify needs {error.name}, which is not installed. "
            'In a clone of guard, run: pip install ".[notify]"'
        ) from None
    services = []
    for number, url in enumerate(urls, 1):
        if (service := Apprise.instantiate(url)) is None:
            raise GuardError(
                f"--notify: apprise does not accept {_which(number, len(urls))}; "
                "`apprise --details` lists each service's form"
            )
        services.append(service)
    return services


def send(services: "list[NotifyBase]", notification: Notification) -> None:
    """Send to all at once. Raises GuardError if any has not taken it in time."""
    from apprise import Apprise, NotifyFormat, NotifyType

    def send_to(number: int, service: "NotifyBase") -> None:
        if Apprise(service).notify(
            body="\n".join(notification.lines),
            title=notification.title,
            notify_type=NotifyType(notification.level),
            body_format=NotifyFormat.TEXT,  # so that it is escaped for a service that takes HTML
        ):
            unsent.discard(number)

    unsent = set(range(1, len(services) + 1))
    threads = [
        threading.Thread(target=send_to, args=numbered, daemon=True)
        for numbered in enumerate(services, 1)
    ]
    deadline_s = time.monotonic() + _TIMEOUT_S
    for thread in threads:
        thread.start()
    for thread in threads:
        thread.join(max(0.0, deadline_s - time.monotonic()))
    failed = [
        f"{_which(n, len(services))} ({services[n - 1].service_name})" for n in sorted(unsent)
    ]
    if failed:
        raise GuardError(
            f"--notify could not send to {' or '.join(failed)}; "
            "to see why, try it with `apprise -vv -b test URL`"
        )


def _which(number: int, count: int) -> str:
    return f"URL {number} of {count}" if count > 1 else "its URL"
