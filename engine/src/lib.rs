//! Distributed training of models with huge embedding tables.
