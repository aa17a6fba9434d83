"""Options in typed sections. Flags, YAML validation and the option reference derive from them."""
