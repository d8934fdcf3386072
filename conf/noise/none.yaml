# Labels stay as they are
type: none
