//! Internal to rowferry: tables, rounds, and their gRPC service and client.
