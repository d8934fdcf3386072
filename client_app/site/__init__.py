"""What a site has: its node config, its data, its folder, and the log of what it sent."""
