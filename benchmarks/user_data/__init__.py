"""`fedltf train` on small, lopsided and mislabelled sets, beside scikit-learn and cleanlab."""
