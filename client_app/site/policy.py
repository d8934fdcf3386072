"""How few images a site lets anything that it sends rest on."""

from client_app.site.node import Node
from fedltf_core.wire.protocol import Order


def min_images(order: Order, node: Node | None) -> int:
    """Return the fewest images that a statistic may rest on. A run cannot lower a site's own."""
    return max(order.settings.federation.min_images, node.min_images if node else 1)
