//! Internal to rowferry: arithmetic on buffers and rows.
