//! Internal to rowferry: click logs and tables, read into batches of ids.
