//! `Save` never overwrites a file.

use std::fs;

use rowferry_kernels::Executor;
use rowferry_pserver::Storage;
use rowferry_pserver::proto::SaveRequest;

use super::*;

#[test]
fn only_a_repeat_of_the_same_call_may_find_its_file_there() {
    let runtime = Runtime::new().unwrap();
    let folder = tempfile::tempdir().unwrap();
    let shard = Shard::new(None, Storage::Anywhere, Arc::new(Executor::new(1).unwrap()));
    let client =
        Client::new(vec![Address::Local(shard)], settings(0, 1), runtime.handle()).unwrap();
    let table = sgd_table(1, 0.0);
    client.join().wait().and_then(|()| client.declare((*table).clone()).wait()).unwrap();
    push(&client, &table, 1.0, &[1, 2], |_| 1.0).wait().unwrap();
    let save = |name: &str, checkpoint, base| {
        let folder = folder.path().join(name);
        fs::create_dir_all(&folder).unwrap();
        let folder = folder.display().to_string();
        let tables = vec!["w".to_owned()];
        let files =
            client.save(SaveRequest { folder, tables, checkpoint, base, ..Default::default() });
        files.wait().map(|files| files.unwrap().remove(0))
    };
    let first = save("a", 1, None).unwrap();
    let read = || fs::read(folder.path().join("a").join(&first.name)).unwrap();
    let bytes = read();
    assert_eq!(save("a", 1, None).unwrap(), first);
    assert!(save("a", 2, None).unwrap_err().to_string().contains("never overwrites"));
    push(&client, &table, 1.0, &[3], |_| 1.0).wait().unwrap();
    assert!(save("a", 1, None).unwrap_err().to_string().contains("never overwrites"));
    assert_eq!(read(), bytes);

    // An increment is repeated too, and gives way to the full file that another shard needs.
    let increment = save("b", 2, Some(1)).unwrap();
    assert_eq!(save("b", 2, Some(1)).unwrap(), increment);
    assert!(save("b", 2, None).unwrap().bytes > increment.bytes);
}
