"""One round on the server: what it declares, which replies count, and how they are reduced."""
