//! Cuts the rows bound for one shard into messages of bounded size.

use std::ops::Range;

/// About what a variable's name and shape add to a message.
const PIECE_OVERHEAD: usize = 400;

/// Some consecutive rows of the `item`-th variable.
#[derive(Clone, Debug, PartialEq)]
pub(super) struct Piece {
    pub item: usize,
    pub rows: Range<usize>,
}

/// Packs `(rows, bytes per row)` items, in order, into at least one part. A part stops within one
/// row of `limit` bytes. An item with no rows still gets a piece.
pub(super) fn pack(
    items: impl Iterator<Item = (Range<usize>, usize)>,
    limit: usize,
) -> Vec<Vec<Piece>> {
    let mut parts = Vec::new();
    let mut part = Vec::new();
    let mut used = 0;
    for (item, (mut rows, row_bytes)) in items.enumerate() {
        loop {
            if used >= limit {
                parts.push(std::mem::take(&mut part));
                used = 0;
            }
            let taken = rows.len().min((limit - used).div_ceil(row_bytes));
            part.push(Piece { item, rows: rows.start..rows.start + taken });
            used += taken * row_bytes + PIECE_OVERHEAD;
            rows.start += taken;
            if rows.is_empty() {
                break;
            }
        }
    }
    parts.push(part);
    parts
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn parts_cover_every_row_once_and_keep_to_the_limit() {
        let items = [(5..5, 8), (3..(1 << 31) + 8, 72), (0..1, 4), (0..7, 262_152)];
        let limit = 4 << 20;
        let parts = pack(items.iter().cloned(), limit);
        for (item, (rows, _)) in items.iter().enumerate() {
            let pieces = parts.iter().flatten().filter(|piece| piece.item == item);
            let end = pieces.fold(None, |end, piece| {
                assert_eq!(piece.rows.start, end.unwrap_or(rows.start));
                Some(piece.rows.end)
            });
            assert_eq!(end, Some(rows.end));
        }
        let bytes =
            |part: &[Piece]| part.iter().map(|p| p.rows.len() * items[p.item].1).sum::<usize>();
        assert!(parts.iter().all(|part| bytes(part) < limit + 262_152));
    }

    #[test]
    fn nothing_to_send_is_still_one_part() {
        assert_eq!(pack(std::iter::empty(), 100), [[]]);
    }
}
