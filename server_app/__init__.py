"""What runs at the coordinator. Internal: the public interface is the `fedltf` package."""
