"""Choose the overrides that `fedltf train` stands for, from a user's images and this machine.

`overrides` puts them together, `layout` recognises the data, and `backbone` picks the model.
`earlier_run` takes them from a run instead, and `earlier_reviews` its reviews.
"""
