"""What a task keeps from round to round, such as BYOL's target or corrected labels."""

from dataclasses import dataclass

from client_app.site.folder import SiteStore
from fedltf_core.wire.protocol import Order
from fedltf_core.wire.weights import Weights


@dataclass(frozen=True)
class SiteState:
    """The order names the state to go on from, so a round whose reply was lost leaves no trace."""

    order: Order
    folder: SiteStore
    notes: list[str]

    def load(self) -> Weights | None:
        """Return the state of the site's last round that counted, if it has one."""
        if (last := self.order.last_state) is None:
            return None
        state = self.folder.state(*last)
        if state is None:
            self.notes.append(f"its state of round {last[1]} is gone; it starts afresh")
        return state

    def save(self, state: Weights) -> None:
        """Keep this round's state. Later orders name it only if this round's reply counts."""
        order = self.order
        self.folder.keep_state(order.phase, order.round, state, fallbacks=order.state_rounds)
