//! Internal to rowferry: variables to bytes and back.
