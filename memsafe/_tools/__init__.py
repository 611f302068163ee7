"""The side tools. None of them is needed to make a batch."""
