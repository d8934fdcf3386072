"""Ways to combine the sites' weights, one reply at a time."""

from collections.abc import Callable

from server_app.aggregators.base import AggregationContext, Aggregator, WeightedMean
from server_app.aggregators.optimisers import ServerAdam, ServerMomentum
from server_app.aggregators.robust import Krum, Median, TrimmedMean

AGGREGATORS: dict[str, Callable[[AggregationContext], Aggregator]] = {
    "mean": lambda _: WeightedMean(),
    "momentum": ServerMomentum,
    "adam": ServerAdam,
    "median": Median,
    "trimmed_mean": TrimmedMean,
    "krum": Krum,
}
