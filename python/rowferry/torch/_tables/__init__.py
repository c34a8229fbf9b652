"""The forward pass: `proxies` catches a call of an embedding, and `table` looks its rows up."""
