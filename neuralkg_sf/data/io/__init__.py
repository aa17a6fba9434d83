"""Readers for users' files.

`tables.read_table` turns every supported format into a `Table` of text cells. The modules
`triples`, `graphs`, `candidates`, `vectors` and `node_tables` assign a meaning to its columns.
"""
