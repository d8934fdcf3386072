"""What a site can learn of its server without joining: its clock, and its release."""

import ssl
import time
from contextlib import suppress
from dataclasses import dataclass
from email.utils import parsedate_to_datetime
from pathlib import Path

import httpx

from fedltf.deploy.toml_files import RELEASE_ROUTE
from fedltf_core.events import format_duration
from fedltf_core.wire.flower_internals import MOST_FAST, MOST_SLOW

_TIMEOUT_SECONDS = 15


@dataclass(frozen=True)
class Contact:
    """The server's answer.

    Attributes:
        seconds_ahead: Of this machine's clock over the server's, to about half a second.
        release: Its version and the fingerprint of its code; None from a server too old to say.
    """

    seconds_ahead: float
    release: tuple[str, str] | None

    @property
    def clock_fault(self) -> str | None:
        """Say what is wrong with this machine's clock, if the server would refuse it."""
        if -MOST_SLOW < self.seconds_ahead < MOST_FAST - 0.5:
            return None
        gap = abs(self.seconds_ahead)
        return (
            f"This machine's clock is {f'{gap:.0f} s' if gap < 600 else format_duration(gap)} "
            f"{'ahead of' if self.seconds_ahead > 0 else 'behind'} the server's, which allows "
            f"{MOST_FAST} s ahead and {MOST_SLOW} s behind. Set both clocks, as with "
            "`timedatectl set-ntp true`"
        )


def contact(server: str, authority: Path) -> Contact:
    """Ask the server, through any proxy that the environment names. Raises httpx.HTTPError."""
    trust = ssl.create_default_context(cafile=authority)
    with httpx.Client(verify=trust, timeout=_TIMEOUT_SECONDS) as client:
        answer = client.get(f"https://{server}{RELEASE_ROUTE}")
    ahead, release = 0.0, None
    with suppress(KeyError, ValueError):
        # The header is cut to whole seconds.
        ahead = time.time() - parsedate_to_datetime(answer.headers["date"]).timestamp() - 0.5
    if answer.is_success and len(words := answer.text.split()) == 2:
        release = words[0][:20], words[1][:20]
    return Contact(ahead, release)
