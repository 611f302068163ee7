"""Makes batches as a stock worker would. A lane is one worker as it was asked for: an id, a seed and a state."""
