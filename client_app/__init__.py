"""What runs at a site. Internal: the public interface is the `fedltf` package."""
