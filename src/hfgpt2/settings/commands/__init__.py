"""The flags of each command other than `train`."""
