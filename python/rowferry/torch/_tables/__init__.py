"""The forward pass: `proxies` catches a call of an embedding, and `table` looks its rows up.

Any other use of a weight goes to `lazy`, which fetches it unless one of the `shortcuts` will do.
"""
