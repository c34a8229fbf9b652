"""The backward pass: averaging dense and row gradients over the ranks. Start at `reducer`."""
