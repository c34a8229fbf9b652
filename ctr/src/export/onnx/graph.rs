//! Builds a graph from expressions.

use std::cell::RefCell;

use bytemuck::Pod;

use super::proto::{self, Attribute, FLOAT, INT64, Node, Tensor, UINT64, ValueInfo};

#[derive(Default)]
pub(super) struct Graph(RefCell<proto::Graph>);

/// A tensor that a node gives, a constant or an input.
#[derive(Clone)]
pub(super) struct Value<'a> {
    graph: &'a Graph,
    name: String,
}

impl Graph {
    /// A value that is declared elsewhere.
    pub(super) fn named(&self, name: &str) -> Value<'_> {
        Value { graph: self, name: name.to_owned() }
    }

    pub(super) fn input(&self, name: &str, sizes: &[&str]) -> Value<'_> {
        self.0.borrow_mut().input.push(ValueInfo::new(name, INT64, sizes));
        self.named(name)
    }

    pub(super) fn output(&self, name: &str, sizes: &[&str], value: &Value) {
        let mut graph = self.0.borrow_mut();
        let (input, output) = (vec![value.name.clone()], vec![name.to_owned()]);
        graph.node.push(Node {
            input,
            output,
            op_type: "Identity".to_owned(),
            attribute: Vec::new(),
        });
        graph.output.push(ValueInfo::new(name, FLOAT, sizes));
    }

    fn constant<T: Pod>(
        &self,
        name: &str,
        data_type: i32,
        shape: &[usize],
        values: &[T],
    ) -> Value<'_> {
        let initializers = &mut self.0.borrow_mut().initializer;
        let name =
            if name.is_empty() { format!("c{}", initializers.len()) } else { name.to_owned() };
        initializers.push(Tensor {
            dims: shape.iter().map(|&size| size as i64).collect(),
            data_type,
            name: name.clone(),
            raw_data: bytemuck::cast_slice(values).to_vec(),
            ..Tensor::default()
        });
        Value { graph: self, name }
    }

    pub(super) fn weights(&self, tensor: &crate::model::Tensor) -> Value<'_> {
        self.constant(&tensor.name, FLOAT, &tensor.shape, &tensor.values)
    }

    pub(super) fn float(&self, value: f32) -> Value<'_> {
        self.constant("", FLOAT, &[], &[value])
    }

    /// An int64 with these bits.
    pub(super) fn int(&self, value: u64) -> Value<'_> {
        self.constant("", INT64, &[], &[value])
    }

    pub(super) fn ints(&self, values: &[i64]) -> Value<'_> {
        self.constant("", INT64, &[values.len()], values)
    }

    pub(super) fn finish(self) -> proto::Graph {
        proto::Graph { name: "rowferry".to_owned(), ..self.0.into_inner() }
    }
}

impl<'a> Value<'a> {
    /// The operator `op` on this and the `others`.
    pub(super) fn with(&self, op: &str, others: &[&Value], attribute: Vec<Attribute>) -> Value<'a> {
        let nodes = &mut self.graph.0.borrow_mut().node;
        let name = format!("{op}{}", nodes.len());
        let input = [self].iter().chain(others).map(|value| value.name.clone()).collect();
        nodes.push(Node { input, output: vec![name.clone()], op_type: op.to_owned(), attribute });
        Value { graph: self.graph, name }
    }

    pub(super) fn unary(&self, op: &str) -> Value<'a> {
        self.with(op, &[], Vec::new())
    }

    pub(super) fn binary(&self, op: &str, other: &Value) -> Value<'a> {
        self.with(op, &[other], Vec::new())
    }

    pub(super) fn add(&self, other: &Value) -> Value<'a> {
        self.binary("Add", other)
    }

    pub(super) fn sub(&self, other: &Value) -> Value<'a> {
        self.binary("Sub", other)
    }

    pub(super) fn mul(&self, other: &Value) -> Value<'a> {
        self.binary("Mul", other)
    }

    pub(super) fn cast(&self, to: i32) -> Value<'a> {
        self.with("Cast", &[], vec![Attribute::int("to", to)])
    }

    /// Of an int64, with zeros coming in.
    pub(super) fn shift_right(&self, bits: u64) -> Value<'a> {
        let bits = self.graph.constant("", UINT64, &[], &[bits]);
        let right = vec![Attribute::text("direction", "RIGHT")];
        self.cast(UINT64).with("BitShift", &[&bits], right).cast(INT64)
    }

    pub(super) fn sum(&self, axis: i64) -> Value<'a> {
        self.with("ReduceSum", &[&self.graph.ints(&[axis])], vec![Attribute::int("keepdims", 0)])
    }

    pub(super) fn unsqueeze(&self, axis: i64) -> Value<'a> {
        self.binary("Unsqueeze", &self.graph.ints(&[axis]))
    }

    pub(super) fn concat(&self, other: &Value, axis: i64) -> Value<'a> {
        self.with("Concat", &[other], vec![Attribute::int("axis", axis)])
    }

    /// A range of the last axis.
    pub(super) fn columns(&self, start: i64, end: i64) -> Value<'a> {
        let [start, end, axis] = [start, end, -1].map(|value| self.graph.ints(&[value]));
        self.with("Slice", &[&start, &end, &axis], Vec::new())
    }
}
