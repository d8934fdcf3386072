# The one reply that is nearest to the others; needs 2 * aggregator.faulty + 3 sites
type: krum
faulty: 1
phases: null
