//! Internal to rowferry: Paddle Fluid's parameter server and its client.
