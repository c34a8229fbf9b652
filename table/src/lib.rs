//! Internal to rowferry: the rows of embedding tables, in memory and in files.
