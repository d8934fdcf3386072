"""What the server and the sites share. Internal: the public interface is the `fedltf` package."""

__version__ = "0.1.0"
