"""Text, sizes and warnings: what every layer may use. Only the standard library is imported."""
