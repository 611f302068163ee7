"""The stored form of a loader's position, its migrations, and resuming from it."""
