"""The files that FedLTF writes. Each has a format version, and none is a pickle."""
