//! Groups the examples of a batch by the row that they use in one field.

use std::hint::select_unpredictable;

use rowferry_kernels::nn::Batch;

const UNSEEN: u32 = u32::MAX;

/// One field's groups. They are numbered as they first appear, not by row, so that sums over them
/// do not depend on the order of the batch's rows.
#[derive(Default)]
pub struct Groups {
    /// Each group's row.
    pub rows: Vec<u32>,
    /// Each example's group.
    pub of_example: Vec<u32>,
}

/// Scratch space for finding groups.
#[derive(Default)]
pub struct Grouper {
    /// All [`UNSEEN`] between calls.
    group_of_row: Vec<u32>,
}

impl Grouper {
    /// Fills `groups` for a single field. Gives up and returns false past `limit` groups.
    pub fn group(
        &mut self,
        batch: &Batch<'_>,
        field: usize,
        limit: usize,
        groups: &mut Groups,
    ) -> bool {
        self.group_of_row.resize(batch.rows.len() / (batch.dim + 1), UNSEEN);
        groups.rows.resize(limit + 1, 0);
        groups.of_example.resize(batch.examples, 0);
        let group_of_row = &mut self.group_of_row[..];
        let rows = &mut groups.rows[..];
        let mut count = 0;
        let examples = batch.index.chunks_exact(batch.fields);
        for (example, group_of_example) in examples.zip(&mut groups.of_example) {
            let row = example[field];
            // Whether a row is new cannot be predicted, so both cases take one path.
            let group = &mut group_of_row[row as usize];
            let is_new = *group == UNSEEN;
            *group = select_unpredictable(is_new, count as u32, *group);
            rows[count] = row;
            *group_of_example = *group;
            count += usize::from(is_new);
            if count > limit {
                break;
            }
        }
        groups.rows.truncate(count);
        for &row in &groups.rows {
            group_of_row[row as usize] = UNSEEN;
        }
        count <= limit
    }
}
