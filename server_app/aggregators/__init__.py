"""Ways to combine the sites' weights, one reply at a time.

A new one is a class with the methods of `base.Aggregator`, a row in the table here, and a file in
conf/aggregator/. Its settings, and the fewest sites it needs, go in `AggregatorSettings`.
"""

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
