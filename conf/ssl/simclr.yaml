# Each view of an image picks its partner among all views in the batch
type: simclr
temperature: 0.5
