//! A slab's first values: from Paddle's files, or else from the config.

use std::io;
use std::path::Path;

use rowferry_kernels::scatter;

use super::slab::{Part, Slab};
use crate::config::{Declaration, Init};
use crate::{names, saved};

impl Slab {
    /// Optimizer state that has no file in `folder` stays as it is.
    pub(crate) fn fill(
        &mut self,
        declared: &Declaration,
        folder: Option<&Path>,
    ) -> Result<(), String> {
        let existing = |name: &str| Some(folder?.join(name)).filter(|path| path.exists());
        for (name, part) in self.parts(&declared.name) {
            let is_weights = matches!(part, Part::Columns(0));
            let whole = names::split_block(&name).0;
            let file = if declared.first_row.is_some() { whole } else { &name };
            let path = match &declared.file {
                Some(own) if is_weights => folder.map(|folder| folder.join(own)),
                _ => existing(file),
            };
            match (path, declared.init) {
                (Some(path), _) => self
                    .load(&path, part, declared.first_row)
                    .map_err(|why| format!("cannot load {}: {why}", path.display()))?,
                _ if !is_weights => {}
                _ if let Some(unused) = existing(whole) => {
                    let unused = unused.display();
                    return Err(format!(
                        "{unused} has the whole parameter; give this block its `first_row`"
                    ));
                }
                (None, Some(Init::Constant(value))) if value.is_finite() => {
                    let Self { height, width, .. } = *self;
                    let stride = self.stride();
                    for row in self.values[..height * stride].chunks_mut(stride) {
                        row[..width].fill(value);
                    }
                }
                _ => {
                    return Err(format!(
                        "it needs a number as `init`, or a file {file} among the `initial_values`"
                    ));
                }
            }
        }
        Ok(())
    }

    fn load(&mut self, path: &Path, part: Part, first_row: Option<usize>) -> io::Result<()> {
        let variable = match part {
            Part::Power(_) => saved::read_first_value(saved::open(path)?)?,
            Part::Columns(_) => saved::read_tensor(saved::open(path)?)?,
        };
        let shape = variable.values().shape();
        let values = variable.values().as_slice::<f32>().map_err(io::Error::other)?;
        let Self { height, width, .. } = *self;
        let stride = self.stride();
        let fits = shape.first().is_some_and(|&rows| {
            rows.checked_mul(width) == Some(values.len())
                && first_row.map_or(rows == height, |first| first.saturating_add(height) <= rows)
        });
        match (part, values) {
            (Part::Power(at), &[power]) => self.powers[at] = power,
            (Part::Columns(at), _) if fits => {
                let own = &values[first_row.unwrap_or(0) * width..][..height * width];
                scatter(own, width, &self.all_rows(), stride, &mut self.values[at * width..]);
            }
            _ => {
                return Err(io::Error::other(format!(
                    "its shape, {shape:?}, does not fit the config's `shape` and `first_row`"
                )));
            }
        }
        Ok(())
    }
}
