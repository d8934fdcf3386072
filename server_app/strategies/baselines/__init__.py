"""The strategies of the methods that FedLTF is compared with."""
