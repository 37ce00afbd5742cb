"""Speed as a ratio against a peer or a hardware limit, measured in the same run."""
