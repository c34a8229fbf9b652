"""The optimizer's step. `global_hook` checks it, and then `optimizer_hook` sends row gradients."""
