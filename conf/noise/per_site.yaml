# A share noise.rate of the sites is very noisy, and the others are clean
type: per_site
rate: 0.4
least: 0.5
most: 1.0
exact: false
