"""Reading and downloading graphs, indexing them, and drawing training batches."""
