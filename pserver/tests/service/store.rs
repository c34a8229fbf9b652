//! A row store that fails.

use std::io;
use std::sync::atomic::{AtomicBool, Ordering::SeqCst};

use rowferry_kernels::Executor;
use rowferry_pserver::{Cursor, Storage};
use rowferry_table::{MemoryStore, Resources, RowStore};

use super::*;

struct FailingStore {
    rows: MemoryStore,
    fails: Arc<AtomicBool>,
}

impl RowStore for FailingStore {
    fn grow_to(&mut self, slots: usize) -> io::Result<()> {
        self.rows.grow_to(slots)
    }

    fn read(&self, slots: &[u32], visit: &mut dyn FnMut(&[f32], &[u32])) -> io::Result<()> {
        if self.fails.load(SeqCst) {
            return Err(io::Error::other("bad sector"));
        }
        self.rows.read(slots, visit)
    }

    fn write(
        &mut self,
        slots: &[u32],
        visit: &mut dyn FnMut(&mut [f32], &[u32]),
    ) -> io::Result<()> {
        self.rows.write(slots, visit)
    }
}

#[test]
fn a_read_that_fails_names_its_table_and_its_cause_and_changes_no_row() {
    let fails = Arc::new(AtomicBool::new(false));
    let switch = fails.clone();
    let mut resources = Resources::new(Arc::new(Executor::new(2).unwrap()));
    resources.new_store = Arc::new(move |stride| {
        Box::new(FailingStore { rows: MemoryStore::new(stride), fails: fails.clone() })
    });
    let shard = Shard::with_resources(resources, Storage::None);
    let cluster = Cluster::of(vec![shard], Duration::from_secs(60));
    let table = sgd_table(16, 0.0);
    let client = cluster.worker(0, 1, &table);
    // Enough for both threads to read.
    let ids = Vec::from_iter(0..20_000);
    push(&client, &table, 1.0, &ids, |id| -(id as f32)).wait().unwrap();
    let before = client.summarize("w").wait().unwrap();

    switch.store(true, SeqCst);
    let errors = [
        pull(&client, &table, &[5]).err(),
        pull(&client, &table, &ids).err(),
        client.scan("w", Cursor::default()).wait().err(),
        client.summarize("w").wait().err(),
    ];
    for error in errors {
        let said = error.unwrap().to_string();
        assert!(said.contains("table \"w\" cannot reach its rows: bad sector"), "{said}");
    }

    switch.store(false, SeqCst);
    assert_eq!(client.summarize("w").wait().unwrap(), before);
    push(&client, &table, 1.0, &[5], |_| 1.0).wait().unwrap();
    assert_eq!(pull(&client, &table, &[5, 6]).unwrap(), [[4.0; 16], [6.0; 16]]);
}
