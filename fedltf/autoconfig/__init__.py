"""Choose the overrides that `fedltf train` stands for, from a user's images and this machine.

`overrides` puts them together, and `layout` recognises the data.
`earlier_run` takes them from a run instead, and `earlier_reviews` its reviews.
"""
