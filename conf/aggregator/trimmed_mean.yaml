# Each weight's mean without the extremes; needs 3 sites
type: trimmed_mean
trim: 0.2
phases: null
