//! NCCL's functions, and a communicator.

use std::ffi::{CStr, c_char, c_int, c_void};
use std::ptr::{null, null_mut};
use std::sync::LazyLock;
use std::time::Duration;

use cudarc::driver::sys::CUstream;
use cudarc::nccl::sys::{
    ncclComm_t, ncclConfig_t, ncclDataType_t, ncclRedOp_t, ncclResult_t, ncclUniqueId,
};
use parking_lot::Mutex;
use rowferry_kernels::cuda::{CudaError, Loaded, Span, Stream};

type Result<T> = std::result::Result<T, CudaError>;

/// The version whose settings this fills in, and the oldest that it accepts.
const OLDEST: u32 = 21803;
const IN_PROGRESS: u32 = ncclResult_t::ncclInProgress as u32;
/// A call takes this long only if `NCCL_COMM_BLOCKING` has overridden our setting.
const LONGEST_CALL: Duration = Duration::from_secs(2);
const BYTE: ncclDataType_t = ncclDataType_t::ncclUint8;

rowferry_kernels::c_functions! {
    struct Functions {
        fn ncclGetVersion(*mut c_int) -> u32;
        fn ncclGetErrorString(u32) -> *const c_char;
        fn ncclGetUniqueId(*mut ncclUniqueId) -> u32;
        fn ncclCommInitRankConfig(*mut ncclComm_t, c_int, ncclUniqueId, c_int, *mut ncclConfig_t) -> u32;
        fn ncclCommGetAsyncError(ncclComm_t, *mut u32) -> u32;
        fn ncclCommAbort(ncclComm_t) -> u32;
        fn ncclGroupStart() -> u32;
        fn ncclGroupEnd() -> u32;
        fn ncclAllReduce(*const c_void, *mut c_void, usize, ncclDataType_t, ncclRedOp_t, ncclComm_t, CUstream) -> u32;
        fn ncclBroadcast(*const c_void, *mut c_void, usize, ncclDataType_t, c_int, ncclComm_t, CUstream) -> u32;
        fn ncclAllGather(*const c_void, *mut c_void, usize, ncclDataType_t, ncclComm_t, CUstream) -> u32;
        fn ncclSend(*const c_void, usize, ncclDataType_t, c_int, ncclComm_t, CUstream) -> u32;
        fn ncclRecv(*mut c_void, usize, ncclDataType_t, c_int, ncclComm_t, CUstream) -> u32;
    }
}

/// What rank 0 makes, and all ranks need to find each other.
pub type UniqueId = [u8; 128];

/// `libnccl.so.2`, with all the functions that are needed.
pub struct NcclLibrary {
    functions: Functions,
    /// Such as 23007 for 2.30.7.
    pub version: u32,
    /// The version, and where it was found.
    pub description: String,
}

impl NcclLibrary {
    /// Loads it, once. That needs no GPU.
    pub fn get() -> Result<&'static Self> {
        static LIBRARY: LazyLock<Result<NcclLibrary>> = LazyLock::new(|| {
            let loaded = Loaded::open("ROWFERRY_NCCL_LIBRARY", &["libnccl.so.2"])?;
            let functions = Functions::resolve(&loaded)?;
            let mut version = 0;
            // SAFETY: it writes one value.
            unsafe { (functions.ncclGetVersion)(&mut version) };
            let number = format!("{}.{}.{}", version / 10_000, version / 100 % 100, version % 100);
            let description = format!("{number} ({})", loaded.path.display());
            if (version as u32) < OLDEST {
                return Err(CudaError(format!(
                    "NCCL {description} is older than 2.18.3; install a newer one"
                )));
            }
            Ok(NcclLibrary { functions, version: version as u32, description })
        });
        LIBRARY.as_ref().map_err(Clone::clone)
    }

    fn check(&self, status: u32) -> Result<()> {
        if status == 0 || status == IN_PROGRESS {
            return Ok(());
        }
        // SAFETY: it returns a static string for any number.
        let text = unsafe { CStr::from_ptr((self.functions.ncclGetErrorString)(status)) };
        Err(CudaError(format!("NCCL failed: {} ({status})", text.to_string_lossy())))
    }

    /// Starts to listen for the other ranks.
    pub fn unique_id(&self) -> Result<UniqueId> {
        let mut id = ncclUniqueId { internal: [0; 128] };
        // SAFETY: it writes one value.
        self.check(unsafe { (self.functions.ncclGetUniqueId)(&mut id) })?;
        Ok(bytemuck::cast(id.internal))
    }
}

/// One of NCCL's operations. All but `Allreduce` move plain bytes.
#[derive(Clone, Copy)]
pub(super) enum Operation {
    Allreduce { data: Span, count: usize, dtype: ncclDataType_t, op: ncclRedOp_t },
    Broadcast { data: Span, root: usize },
    Allgather { own: Span, all: Span },
    Send { data: Span, peer: usize },
    Receive { data: Span, peer: usize },
}

/// Its calls return at once, and NCCL carries them out in the background. Only such a communicator
/// may be aborted, and only while no call is inside it. Dropping it aborts it.
pub(super) struct Communicator {
    library: &'static NcclLibrary,
    stream: Stream,
    /// Every call holds the lock. An abort takes the handle away.
    raw: Mutex<Option<usize>>,
}

fn live(raw: Option<usize>) -> Result<ncclComm_t> {
    raw.map(|raw| raw as ncclComm_t).ok_or_else(|| CudaError("NCCL has been aborted".to_owned()))
}

impl Communicator {
    /// Starts to connect to the other ranks.
    pub(super) fn start(id: UniqueId, rank: usize, size: usize, stream: Stream) -> Result<Self> {
        let library = NcclLibrary::get()?;
        let id = ncclUniqueId { internal: bytemuck::cast(id) };
        let mut raw = null_mut();
        let mut settings = ncclConfig_t {
            size: size_of::<ncclConfig_t>(),
            magic: 0xcafe_beef,
            version: OLDEST,
            blocking: 0,
            cgaClusterSize: c_int::MIN,
            minCTAs: c_int::MIN,
            maxCTAs: c_int::MIN,
            netName: null(),
            splitShare: c_int::MIN,
        };
        let init = library.functions.ncclCommInitRankConfig;
        // SAFETY: the settings say their own size and version, and NCCL copies them.
        let status = stream
            .enter(|| unsafe { init(&mut raw, size as c_int, id, rank as c_int, &mut settings) });
        library.check(status?)?;
        Ok(Self { library, stream, raw: Mutex::new(Some(raw as usize)) })
    }

    /// Whether the last call is complete. It fails if NCCL has met an error in the background.
    pub(super) fn is_ready(&self) -> Result<bool> {
        let Some(raw) = self.raw.try_lock() else { return Ok(false) };
        let mut state = 0;
        let get_state = self.library.functions.ncclCommGetAsyncError;
        // SAFETY: the handle is live, and it writes one value.
        self.library.check(unsafe { get_state(live(*raw)?, &mut state) })?;
        self.library.check(state).map(|()| state != IN_PROGRESS)
    }

    /// Starts to queue `operations` as one group. They are on the stream once it is ready again.
    pub(super) fn issue(&self, operations: &[Operation]) -> Result<()> {
        let nccl = &self.library.functions;
        let raw = self.raw.lock();
        let comm = live(*raw)?;
        let stream = self.stream.raw();
        let at = |span: Span| span.address() as *mut c_void;
        // SAFETY: each span is GPU memory of the length given, and `transfer` sizes the gathered one.
        let issue = |operation: &Operation| unsafe {
            self.library.check(match *operation {
                Operation::Allreduce { data, count, dtype, op } => {
                    (nccl.ncclAllReduce)(at(data), at(data), count, dtype, op, comm, stream)
                }
                Operation::Broadcast { data, root } => {
                    let root = root as c_int;
                    (nccl.ncclBroadcast)(at(data), at(data), data.bytes(), BYTE, root, comm, stream)
                }
                Operation::Allgather { own: part, all } => {
                    (nccl.ncclAllGather)(at(part), at(all), part.bytes(), BYTE, comm, stream)
                }
                Operation::Send { data, peer } => {
                    (nccl.ncclSend)(at(data), data.bytes(), BYTE, peer as c_int, comm, stream)
                }
                Operation::Receive { data, peer } => {
                    (nccl.ncclRecv)(at(data), data.bytes(), BYTE, peer as c_int, comm, stream)
                }
            })
        };
        self.stream.enter(|| {
            // SAFETY: these take no arguments, and come as a pair.
            self.library.check(unsafe { (nccl.ncclGroupStart)() })?;
            let issued = operations.iter().try_for_each(issue);
            // SAFETY: as above.
            issued.and(self.library.check(unsafe { (nccl.ncclGroupEnd)() }))
        })?
    }

    /// Ends its kernels, and its work in the background.
    pub(super) fn abort(&self) {
        if let Some(raw) = self.raw.try_lock_for(LONGEST_CALL).and_then(|mut raw| raw.take()) {
            let abort = self.library.functions.ncclCommAbort;
            // SAFETY: no call has the handle, and no later one gets it.
            let _ = self.stream.enter(|| unsafe { abort(raw as ncclComm_t) });
        }
    }
}

impl Drop for Communicator {
    fn drop(&mut self) {
        self.abort();
    }
}
