//! Rows that have been parsed, in the form in which the scratch files hold them.
//!
//! A row is a record of 64-bit words: its label and weight, a word for each single field, and if
//! there are lists, their lengths and where their members start. Records are all of one size, so a
//! row is found by its number. A word is an id, except for a number that has yet to find its bucket.

use xxhash_rust::xxh3::{xxh3_64, xxh3_64_with_seed};

use super::batch::BatchBuilder;
use crate::columns::{Columns, Field, FieldKind, LibSvm, Misfit, Quantity};

/// Rows that are being written.
#[derive(Default)]
pub(crate) struct EncodedRows {
    pub(crate) records: Vec<u64>,
    pub(crate) members: Vec<u64>,
    /// How many members have gone to the scratch file already.
    pub(crate) earlier_members: u64,
}

#[derive(Clone, Copy)]
pub(crate) struct RowStart {
    record: usize,
    members: usize,
}

impl EncodedRows {
    pub(crate) fn clear(&mut self) {
        self.records.clear();
        self.members.clear();
    }

    #[inline]
    pub(crate) fn start_row(&mut self, is_positive: bool, weight: f32) -> RowStart {
        let start = RowStart { record: self.records.len(), members: self.members.len() };
        self.records.push(u64::from(is_positive) << 32 | u64::from(weight.to_bits()));
        start
    }

    pub(crate) fn push_bag(
        &mut self,
        fill: impl FnOnce(&mut Vec<u64>) -> Result<(), Misfit>,
    ) -> Result<(), Misfit> {
        let before = self.members.len();
        fill(&mut self.members)?;
        self.records.push((self.members.len() - before) as u64);
        Ok(())
    }

    #[inline]
    pub(crate) fn finish_row(&mut self, start: RowStart) {
        // No bag is empty, so only a row with no lists has no members.
        if self.members.len() > start.members {
            self.records.push(self.earlier_members + start.members as u64);
        }
    }

    pub(crate) fn drop_row(&mut self, start: RowStart) {
        self.records.truncate(start.record);
        self.members.truncate(start.members);
    }

    #[inline]
    pub(crate) fn last(&self, shape: RowShape) -> Row<'_> {
        let record = &self.records[self.records.len() - shape.words()..];
        shape.row(record, &self.members, self.earlier_members)
    }
}

#[derive(Clone, Copy, Debug)]
pub(crate) struct RowShape {
    single_words: usize,
    lists: usize,
}

impl RowShape {
    pub(crate) fn of(columns: &Columns) -> RowShape {
        // A feature of libSVM is its index and its value.
        let words_each = if columns.libsvm.is_some() { 2 } else { 1 };
        RowShape {
            single_words: words_each * columns.single_fields(),
            lists: columns.list_fields(),
        }
    }

    /// The length of a record.
    #[inline]
    pub(crate) fn words(self) -> usize {
        1 + self.single_words + self.lists + usize::from(self.lists > 0)
    }

    /// Where a record's members are among all of them.
    #[inline]
    pub(crate) fn members_of(self, record: &[u64]) -> std::ops::Range<u64> {
        match &record[1 + self.single_words..] {
            [lengths @ .., start] => *start..start + lengths.iter().sum::<u64>(),
            [] => 0..0,
        }
    }

    /// `members` are those from number `first` on.
    #[inline]
    pub(crate) fn row<'a>(self, record: &'a [u64], members: &'a [u64], first: u64) -> Row<'a> {
        let own = self.members_of(record);
        let members = match self.lists {
            0 => &[],
            _ => &members[(own.start - first) as usize..(own.end - first) as usize],
        };
        Row {
            record: &record[..1 + self.single_words + self.lists],
            single_words: self.single_words,
            members,
        }
    }
}

#[derive(Clone, Copy)]
pub(crate) struct Row<'a> {
    /// Without the start of the members.
    record: &'a [u64],
    single_words: usize,
    pub(crate) members: &'a [u64],
}

impl<'a> Row<'a> {
    pub(crate) fn is_positive(self) -> bool {
        self.record[0] >> 32 == 1
    }

    pub(crate) fn weight(self) -> f32 {
        f32::from_bits(self.record[0] as u32)
    }

    #[inline]
    pub(crate) fn singles(self) -> &'a [u64] {
        &self.record[1..=self.single_words]
    }

    fn bags(self) -> impl Iterator<Item = &'a [u64]> {
        let mut rest = self.members;
        let lengths = self.record[1 + self.single_words..].iter();
        lengths.filter_map(move |&length| rest.split_off(..length as usize))
    }

    #[inline]
    pub(crate) fn hash(self) -> u64 {
        let hash = xxh3_64(bytemuck::cast_slice(self.record));
        if self.members.is_empty() {
            hash
        } else {
            xxh3_64_with_seed(bytemuck::cast_slice(self.members), hash)
        }
    }
}

/// Turns rows into examples, by putting their numbers into buckets.
pub(crate) struct RowDecoder<'a> {
    quantities: Vec<(usize, &'a Field)>,
    libsvm: Option<&'a LibSvm>,
}

impl<'a> RowDecoder<'a> {
    pub(crate) fn new(columns: &'a Columns) -> Self {
        let fields = columns.fields.iter().enumerate();
        let quantities = fields.filter(|(_, field)| field.kind() == FieldKind::Quantity).collect();
        RowDecoder { quantities, libsvm: columns.libsvm.as_ref() }
    }

    #[inline]
    pub(crate) fn decode(&self, row: Row, examples: &mut BatchBuilder) {
        if let Some(libsvm) = self.libsvm {
            for &feature in row.singles().as_chunks().0 {
                examples.push_singles(&[libsvm.id(feature)]);
            }
            for bag in row.bags() {
                examples.push_bag(bag.as_chunks().0.iter().map(|&feature| libsvm.id(feature)));
            }
        } else {
            let ids = examples.push_singles(row.singles());
            for &(place, field) in &self.quantities {
                ids[place] = field.quantity_id(Quantity(row.singles()[place]));
            }
            for bag in row.bags() {
                examples.push_bag(bag.iter().copied());
            }
        }
        examples.finish_row(row.is_positive(), row.weight());
    }
}
