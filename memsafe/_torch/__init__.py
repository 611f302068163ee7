"""The engine's only access to torch's private names."""
