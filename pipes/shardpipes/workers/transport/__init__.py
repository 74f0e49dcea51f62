"""Getting requests to workers, and their batches back."""
