//! Internal to rowferry: joining, heartbeats, the plan and supervision.
