use rowferry_kernels::{ABSENT, Crew, mix64, scatter_add};

#[test]
fn any_crew_expands_and_merges_like_a_plain_loop() {
    for (threads, width, count, rows) in [(1, 3, 10, 4), (2, 16, 20_000, 700), (5, 17, 30_001, 1)] {
        let crew = Crew::new(threads).unwrap();
        let pick = |n: u64| if n % 11 == 3 { ABSENT } else { (mix64(n) % rows) as u32 };
        let index: Vec<u32> = (0..count).map(pick).collect();
        let values: Vec<f32> =
            (0..count * width as u64).map(|n| (mix64(n) % 999) as f32 / 7.0).collect();

        let mut expected = vec![0.0; rows as usize * width];
        for (row, &at) in values.chunks(width).zip(&index).filter(|(_, at)| **at != ABSENT) {
            let sums = expected[at as usize * width..].iter_mut();
            sums.zip(row).for_each(|(sum, value)| *sum += value);
        }
        let mut merged = crew.zeros(rows as usize, width);
        crew.by_target((&values, width), &index, (&mut merged, width), |values, index, out| {
            scatter_add(values, width, index, 1.0, out)
        });
        assert!(merged == expected, "{threads} threads");

        let row = |&at: &u32| match at {
            ABSENT => vec![0.0; width],
            _ => merged[at as usize * width..][..width].to_vec(),
        };
        assert!(crew.expand(&merged, width, &index).into_iter().eq(index.iter().flat_map(row)));
    }
}
