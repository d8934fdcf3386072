"""Choose the overrides that `fedltf train` stands for, from a user's images and this machine.

`overrides` recognises the data and puts them together.
`earlier_run` takes them, and the reviews, from a run instead.
"""
