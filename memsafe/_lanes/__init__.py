"""Makes batches as a stock worker would.

A lane is one worker as the user asked for it: an id, a seed and a state. Any process can run a lane.
"""
