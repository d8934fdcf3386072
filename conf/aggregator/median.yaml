# Each weight's median; withstands wild sites, and needs 3
type: median
phases: null
