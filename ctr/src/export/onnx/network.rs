//! The graph of each kind of model. docs/training.md has their sums.

use std::path::Path;

use rowferry::SavedTable;
use rowferry_kernels::Distribution;

use super::file::{TableData, write_model};
use super::graph::{Graph, Value};
use super::lookup;
use super::proto::{Attribute, FLOAT};
use crate::error::{Error, Result};
use crate::model::{Architecture, Kind, Norm, Tensor};

/// `tensors` are the model's dense weights.
pub(in crate::export) fn write(
    architecture: &Architecture,
    tensors: &[Tensor],
    table: &SavedTable,
    folder: &Path,
) -> Result<()> {
    if !matches!(table.spec().distribution, Distribution::Normal { .. }) {
        return Err(Error::Refused("the table was not made by `rowferry train`".to_owned()));
    }
    let data = TableData::write(table, folder)?;
    let graph = Graph::default();
    for tensor in tensors {
        graph.weights(tensor);
    }
    let rows_of = |ids| lookup::rows(&graph, table, data.buckets, ids);
    let Architecture { single_fields: singles, multi_fields: lists, .. } = *architecture;
    let ids = (singles > 0).then(|| graph.input("ids", &["batch", &singles.to_string()]));
    let members =
        (lists > 0).then(|| graph.input("lists", &["batch", &lists.to_string(), "longest"]));
    let means = members.as_ref().map(|members| mean_of_members(&graph, members, &rows_of(members)));
    let parts = ids.as_ref().map(rows_of).into_iter().chain(means);
    let rows =
        parts.reduce(|singles, lists| singles.concat(&lists, 1)).expect("a model has fields");
    graph.output(
        "scores",
        &["batch"],
        &logits(&graph, architecture, &rows).sum(1).unary("Sigmoid"),
    );
    write_model(graph.finish(), data, folder)
}

/// A member of 0 is padding.
fn mean_of_members<'a>(graph: &'a Graph, members: &Value<'a>, rows: &Value<'a>) -> Value<'a> {
    let counts = members.binary("Equal", &graph.int(0)).unary("Not").cast(FLOAT).unsqueeze(3);
    rows.mul(&counts).sum(2).binary("Div", &counts.sum(2).binary("Max", &graph.float(1.0)))
}

/// From `[batch, fields, width]` to `[batch, 1]`.
fn logits<'a>(graph: &'a Graph, architecture: &Architecture, rows: &Value<'a>) -> Value<'a> {
    let linear = rows.columns(0, 1).sum(1);
    if architecture.kind == Kind::Lr {
        return linear.add(&graph.named("bias"));
    }
    let vectors = rows.columns(1, i64::MAX);
    let inputs = vectors.unary("Flatten");
    let interactions = match architecture.kind {
        Kind::DcnV2 => {
            let cross = |x: Value<'a>, layer| {
                inputs.mul(&dense(graph, &format!("cross.{layer}"), &x)).add(&x)
            };
            let crossed = (0..architecture.cross_layers).fold(inputs.clone(), cross);
            crossed.binary("MatMul", &graph.named("cross.head").unsqueeze(1))
        }
        _ => {
            let sums = vectors.sum(1);
            let twice = sums.mul(&sums).sub(&vectors.mul(&vectors).sum(1));
            twice.sum(1).unsqueeze(1).mul(&graph.float(0.5))
        }
    };
    let rest = match architecture.kind.has_perceptron() {
        true => perceptron(graph, architecture, inputs),
        false => graph.named("bias"),
    };
    linear.add(&interactions).add(&rest)
}

fn weight_and_bias<'a>(graph: &'a Graph, name: &str) -> [Value<'a>; 2] {
    ["weight", "bias"].map(|part| graph.named(&format!("{name}.{part}")))
}

fn dense<'a>(graph: &'a Graph, name: &str, inputs: &Value<'a>) -> Value<'a> {
    inputs.with("Gemm", &weight_and_bias(graph, name).each_ref(), vec![Attribute::int("transB", 1)])
}

fn perceptron<'a>(
    graph: &'a Graph,
    architecture: &Architecture,
    mut values: Value<'a>,
) -> Value<'a> {
    for layer in 0..architecture.hidden.len() {
        values = dense(graph, &format!("mlp.{layer}"), &values);
        if architecture.norm == Norm::Layer {
            let affine = weight_and_bias(graph, &format!("mlp.{layer}.norm"));
            values = values.with("LayerNormalization", &affine.each_ref(), Vec::new());
        }
        values = values.unary("Relu");
    }
    dense(graph, &format!("mlp.{}", architecture.hidden.len()), &values)
}
