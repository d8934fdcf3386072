"""What travels between the server and the sites, and how it is packed."""
