//! Internal to rowferry: the communicator and its backends.
