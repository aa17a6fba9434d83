"""The records in results/, and the tables that are generated from them."""
