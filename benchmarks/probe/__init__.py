"""The probe of fedltf_plus on real images, beside an earlier release and scikit-learn."""
