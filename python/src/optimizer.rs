//! A rule for rows, from the names that torch gives its hyperparameters.

use std::collections::HashMap;

use pyo3::prelude::*;

use crate::rank::{invalid, to_exception};

#[pyclass(frozen)]
pub(crate) struct Optimizer(pub rowferry::Optimizer);

#[pymethods]
impl Optimizer {
    #[new]
    fn new(rule: &str, settings: HashMap<String, f64>) -> PyResult<Self> {
        let get = |name: &str| settings.get(name).copied().unwrap_or(0.0);
        let start = match rule {
            "sgd" | "decaying_sgd" | "momentum" => rowferry::Optimizer::sgd,
            "adagrad" => rowferry::Optimizer::adagrad,
            "rowwise_adagrad" => rowferry::Optimizer::rowwise_adagrad,
            "sparse_adam" => rowferry::Optimizer::adam,
            "adam" if get("decoupled_weight_decay") != 0.0 => rowferry::Optimizer::adamw,
            "adam" => rowferry::Optimizer::dense_adam,
            "ftrl" => rowferry::Optimizer::ftrl,
            _ => return Err(invalid(format!("there is no rule {rule:?}"))),
        };
        let mut optimizer = start(get("lr"));
        // These two choose the rule, whatever their values.
        if rule == "momentum" {
            optimizer = optimizer.momentum(get("momentum"));
        }
        if rule != "sgd" {
            optimizer = optimizer.weight_decay(get("weight_decay"));
        }
        let optimizer = optimizer
            .dampening(get("dampening"))
            .nesterov(get("nesterov") != 0.0)
            .eps(get("eps"))
            .lr_decay(get("lr_decay"))
            .initial_accumulator(get("initial_accumulator_value"))
            .l1(get("l1"))
            .l2(get("l2"))
            .beta(get("beta"));
        let betas = settings.get("beta1").zip(settings.get("beta2"));
        let optimizer = betas.map_or(optimizer, |(&beta1, &beta2)| optimizer.betas(beta1, beta2));
        optimizer.check(rule).map_err(to_exception)?;
        Ok(Self(optimizer))
    }
}
