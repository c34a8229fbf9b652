use std::collections::HashMap;

use rowferry_kernels::{Deduper, mix64};

use crate::inputs::at_each_level;

#[test]
fn mix64_gives_the_splitmix64_sequence() {
    let outputs = [1u64, 2, 3].map(|n| mix64(n.wrapping_mul(0x9E37_79B9_7F4A_7C15)));
    assert_eq!(outputs, [0xE220_A839_7B1D_CDAF, 0x6E78_9E6A_A1B9_65F4, 0x06C4_5D18_8009_454F]);
}

#[test]
fn a_reused_deduper_matches_a_hash_map() {
    at_each_level(40, |inputs| {
        let mut deduper = Deduper::default();
        let mut unique = vec![7];
        let mut index = vec![7];
        for _ in 0..8 {
            let longest = inputs.pick(&[2, 8, 3000]);
            let len = inputs.below(longest);
            let kinds = inputs.pick(&[1, 5, 500, usize::MAX]);
            // Steps of -1 bring in u64::MAX; steps of 2^48 differ only in the high bits.
            let step = inputs.pick(&[1, u64::MAX, 1 << 48]);
            let ids =
                inputs.unaligned(len, |inputs| (inputs.below(kinds) as u64).wrapping_mul(step));
            deduper.dedupe(&ids, &mut unique, &mut index);

            let mut seen = HashMap::new();
            let mut expected = Vec::new();
            assert_eq!(index.len(), len);
            for (&id, &found) in ids.iter().zip(&index) {
                let position = *seen.entry(id).or_insert_with(|| {
                    expected.push(id);
                    expected.len() as u32 - 1
                });
                assert_eq!(found, position);
            }
            assert_eq!(unique, expected);
        }
    });
}
