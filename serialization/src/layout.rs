//! The meta: written from a variable, and checked on arrival.

use rowferry_tensor::{DType, TensorError, Variable, check_lod, element_count};

use crate::DecodeError;
use crate::sendrecv::variable_message::{LodData, Type};
use crate::sendrecv::{VarType, VariableMessage};

const TYPE_NUMBERS: [(DType, Type); DType::ALL.len()] = [
    (DType::F32, Type::Fp32),
    (DType::F64, Type::Fp64),
    (DType::I32, Type::Int32),
    (DType::I64, Type::Int64),
    (DType::Bool, Type::Bool),
    (DType::F16, Type::Fp16),
    (DType::BF16, Type::Bf16),
];

/// Everything about a variable but its values and ids, known to be consistent.
#[derive(Clone, Debug, PartialEq, Eq)]
pub struct Layout {
    dtype: DType,
    shape: Vec<usize>,
    pub(crate) kind: Kind,
}

#[derive(Clone, Debug, PartialEq, Eq)]
pub(crate) enum Kind {
    Dense,
    LoD(Vec<Vec<usize>>),
    Rows { height: Option<u64> },
}

impl Layout {
    pub fn dtype(&self) -> DType {
        self.dtype
    }

    /// The shape of the values. Its size in bytes fits an `isize`.
    pub fn shape(&self) -> &[usize] {
        &self.shape
    }

    /// Whether the variable is selected rows. If so, `shape()[0]` exists and counts the ids.
    pub fn is_rows(&self) -> bool {
        matches!(self.kind, Kind::Rows { .. })
    }

    /// The height of the table, if the variable is selected rows of a bounded one.
    pub(crate) fn height(&self) -> Option<u64> {
        if let Kind::Rows { height } = self.kind { height } else { None }
    }

    pub fn value_count(&self) -> usize {
        self.shape.iter().product()
    }

    pub(crate) fn value_bytes(&self) -> usize {
        self.value_count() * self.dtype.size()
    }

    pub(crate) fn id_count(&self) -> Option<usize> {
        self.is_rows().then(|| self.shape[0])
    }

    pub(crate) fn new(dtype: DType, shape: Vec<usize>, kind: Kind) -> Result<Self, DecodeError> {
        element_count(dtype, &shape)?;
        let rows = shape.first().copied().ok_or(TensorError::Scalar);
        match &kind {
            Kind::Dense => {}
            Kind::LoD(lod) => check_lod(lod, rows?)?,
            // Rows of width 0 have no values to limit their number, yet their ids take room.
            Kind::Rows { .. } => _ = element_count(DType::I64, &[rows?])?,
        }
        Ok(Self { dtype, shape, kind })
    }

    pub(crate) fn of(variable: &Variable) -> Self {
        let kind = match variable {
            Variable::Dense(_) => Kind::Dense,
            Variable::LoD(sequences) => Kind::LoD(sequences.lod().to_vec()),
            Variable::Rows(rows) => Kind::Rows { height: rows.height() },
        };
        Self { dtype: variable.values().dtype(), shape: variable.values().shape().to_vec(), kind }
    }

    pub(crate) fn from_meta(meta: &VariableMessage) -> Result<Self, DecodeError> {
        let inline = meta.serialized.len() + meta.rows.len();
        if inline != 0 {
            return Err(DecodeError::InlinePayload { found: inline });
        }
        let kind = kind_of(meta)?;
        let &(dtype, _) = TYPE_NUMBERS
            .iter()
            .find(|&&(_, number)| number as i32 == meta.data_type)
            .ok_or(DecodeError::UnknownType { found: meta.data_type })?;
        Self::new(dtype, sizes("dims", &meta.dims)?, kind)
    }

    pub(crate) fn to_meta(&self, name: &str) -> VariableMessage {
        // Checked sizes fit an isize, and checked heights an i64.
        let signed = |sizes: &[usize]| sizes.iter().map(|&size| size as i64).collect();
        let lod = if let Kind::LoD(lod) = &self.kind { lod.as_slice() } else { &[] };
        let &(_, data_type) = TYPE_NUMBERS
            .iter()
            .find(|&&(dtype, _)| dtype == self.dtype)
            .expect("every type has a number");
        VariableMessage {
            varname: name.to_owned(),
            r#type: if self.is_rows() { VarType::SelectedRows } else { VarType::LodTensor }.into(),
            data_type: data_type.into(),
            dims: signed(&self.shape),
            lod_level: lod.len() as i64,
            lod: lod.iter().map(|level| LodData { lod_data: signed(level) }).collect(),
            slr_height: self.height().unwrap_or(0) as i64,
            ..VariableMessage::default()
        }
    }
}

fn kind_of(meta: &VariableMessage) -> Result<Kind, DecodeError> {
    let levels = meta.lod.len();
    if usize::try_from(meta.lod_level) != Ok(levels) {
        return Err(DecodeError::LodLevels { declared: meta.lod_level, found: levels });
    }
    match VarType::try_from(meta.r#type) {
        Ok(VarType::LodTensor) if levels == 0 => Ok(Kind::Dense),
        Ok(VarType::LodTensor) => {
            let lod = meta.lod.iter().map(|level| sizes("lod", &level.lod_data));
            Ok(Kind::LoD(lod.collect::<Result<_, _>>()?))
        }
        Ok(VarType::SelectedRows) if levels == 0 => {
            let height: u64 = size("slr_height", meta.slr_height)?;
            Ok(Kind::Rows { height: (height != 0).then_some(height) })
        }
        Ok(VarType::SelectedRows) => Err(DecodeError::LodOnRows { found: levels }),
        Ok(VarType::NcclId) | Err(_) => Err(DecodeError::UnknownKind { found: meta.r#type }),
    }
}

fn size<T: TryFrom<i64>>(field: &'static str, found: i64) -> Result<T, DecodeError> {
    T::try_from(found).map_err(|_| DecodeError::NotASize { field, found })
}

fn sizes(field: &'static str, found: &[i64]) -> Result<Vec<usize>, DecodeError> {
    found.iter().map(|&found| size(field, found)).collect()
}
