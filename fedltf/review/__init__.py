"""`fedltf review`: a page on which a person checks labels."""
