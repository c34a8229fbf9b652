//! The rowferry command.
