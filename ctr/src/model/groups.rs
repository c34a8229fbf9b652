//! Groups the examples of a batch by the row that they use in one field.

use super::fields::Batch;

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
        self.group_of_row.resize(batch.input_rows(), UNSEEN);
        groups.rows.clear();
        groups.of_example.resize(batch.examples, 0);
        for (example, group_of_example) in groups.of_example.iter_mut().enumerate() {
            let row = batch.example(example)[field];
            let group = &mut self.group_of_row[row as usize];
            if *group == UNSEEN {
                *group = groups.rows.len() as u32;
                groups.rows.push(row);
                if groups.rows.len() > limit {
                    break;
                }
            }
            *group_of_example = *group;
        }
        for &row in &groups.rows {
            self.group_of_row[row as usize] = UNSEEN;
        }
        groups.rows.len() <= limit
    }
}
