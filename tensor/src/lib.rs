//! Internal to rowferry: tensors and sparse rows.
