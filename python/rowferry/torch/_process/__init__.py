"""How a process finds the other ranks, and how it ends: by exit, exception or signal."""
