//! Internal to rowferry: click-log readers and the models behind rowferry train.
