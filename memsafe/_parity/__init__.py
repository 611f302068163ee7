"""What makes the batches stock's: sampling, seeding, fetching and collation."""
