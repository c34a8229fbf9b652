//! The linked binding runs alone. `scripts/test --all` also runs it under a launcher.

use std::time::Duration;

use rowferry_collective::MpiLibrary;

#[test]
fn a_lone_process_starts_and_ends_the_linked_mpi_once() {
    // With no family to search for, only a linked library can be found.
    let start = || MpiLibrary::find(None, &[]).unwrap().start(Duration::from_secs(60));
    let mut mpi = start().unwrap();
    assert_eq!((mpi.rank(), mpi.size()), (0, 1));
    mpi.leave().unwrap();
    assert!(start().err().unwrap().to_string().contains("cannot start again"));
}
