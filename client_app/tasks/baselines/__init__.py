"""The tasks of the methods that FedLTF is compared with."""
