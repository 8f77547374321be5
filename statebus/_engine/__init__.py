"""The bus and its sessions: locks, commits, delivery and the agent loop."""
