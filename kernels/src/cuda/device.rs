//! Streams, and the events that order them.

use std::collections::BTreeMap;
use std::ptr::null_mut;
use std::sync::{Mutex, OnceLock, PoisonError};
use std::time::{Duration, Instant};

use cudarc::driver::sys::{
    CUcontext, CUevent, CUevent_flags, CUmemAllocationHandleType, CUmemAllocationType,
    CUmemLocationType, CUmemPool_attribute, CUmemPoolProps, CUstream, CUstream_flags,
};

use super::driver::{Driver, NOT_READY, driver};
use super::error::{CudaError, Result};

/// What our pool keeps of freed memory. At its default of 0, every step allocates anew.
const POOL_BYTES: u64 = 1 << 30;
/// Only a stuck GPU takes this long. A collective that is stuck is aborted by its own deadline.
const LONGEST_WAIT: Duration = Duration::from_secs(3600);
const YIELD: Duration = Duration::from_millis(2);

/// A GPU's primary context, which PyTorch and the CUDA runtime use too.
pub(super) struct Device {
    pub driver: &'static Driver,
    ordinal: usize,
    context: usize,
    /// Our own, since the default pool is also that of PyTorch's `cudaMallocAsync` backend.
    pub pool: usize,
    pub architecture: u32,
    /// The handles of the kernels, once `program` has loaded them.
    pub kernels: OnceLock<Result<Vec<usize>>>,
}

impl Device {
    fn open(ordinal: usize) -> Result<&'static Self> {
        static OPEN: Mutex<BTreeMap<usize, &'static Device>> = Mutex::new(BTreeMap::new());
        let mut open = OPEN.lock().unwrap_or_else(PoisonError::into_inner);
        if let Some(device) = open.get(&ordinal) {
            return Ok(device);
        }
        let driver = driver()?;
        let handle = driver.device(ordinal)?;
        let mut context = null_mut();
        // SAFETY: it writes one value.
        let status = unsafe { (driver.cuDevicePrimaryCtxRetain)(&mut context, handle) };
        driver.check("open a GPU", status)?;
        let architecture = driver.architecture(handle)?;
        let context = context as usize;
        let mut device =
            Self { driver, ordinal, context, pool: 0, architecture, kernels: OnceLock::new() };
        device.pool = device.create_pool()?;
        Ok(open.entry(ordinal).or_insert(Box::leak(Box::new(device))))
    }

    fn create_pool(&self) -> Result<usize> {
        let mut pool = null_mut();
        let mut kept = POOL_BYTES;
        let threshold = CUmemPool_attribute::CU_MEMPOOL_ATTR_RELEASE_THRESHOLD;
        // SAFETY: zero is a value of every field. Each call reads or writes one value of its type.
        unsafe {
            let mut properties: CUmemPoolProps = std::mem::zeroed();
            properties.allocType = CUmemAllocationType::CU_MEM_ALLOCATION_TYPE_PINNED;
            properties.handleTypes = CUmemAllocationHandleType::CU_MEM_HANDLE_TYPE_NONE;
            properties.location.type_ = CUmemLocationType::CU_MEM_LOCATION_TYPE_DEVICE;
            properties.location.id = self.ordinal as i32;
            self.call("pool memory", |d| (d.cuMemPoolCreate)(&mut pool, &properties))?;
            self.call("pool memory", |d| {
                (d.cuMemPoolSetAttribute)(pool, threshold, (&raw mut kept).cast())
            })?;
        }
        Ok(pool as usize)
    }

    /// Runs `work` with this GPU current, and leaves the thread's own as it was.
    fn enter<T>(&self, work: impl FnOnce() -> T) -> Result<T> {
        let driver = self.driver;
        // SAFETY: the context is retained for good.
        let status = unsafe { (driver.cuCtxPushCurrent_v2)(self.context as CUcontext) };
        driver.check("use a GPU", status)?;
        let outcome = work();
        // SAFETY: it writes one value.
        driver.check("use a GPU", unsafe { (driver.cuCtxPopCurrent_v2)(&mut null_mut()) })?;
        Ok(outcome)
    }

    pub(super) fn call(&self, what: &str, call: impl FnOnce(&Driver) -> u32) -> Result<()> {
        self.driver.check(what, self.enter(|| call(self.driver))?)
    }
}

/// A queue of work on one GPU.
#[derive(Clone, Copy)]
pub struct Stream {
    pub(super) device: &'static Device,
    raw: usize,
}

impl Stream {
    /// The default stream of a GPU.
    pub fn default_of(ordinal: usize) -> Result<Self> {
        Device::open(ordinal).map(|device| Self { device, raw: 0 })
    }

    /// Another stream of the same GPU.
    ///
    /// # Safety
    /// `raw` must be a stream of its primary context, and outlive all work and memory on it.
    pub unsafe fn with_raw(self, raw: usize) -> Self {
        Self { raw, ..self }
    }

    /// A new stream of the same GPU, which goes first when both have work, and lives for good.
    pub fn beside(self) -> Result<Self> {
        let mut raw = null_mut();
        let flags = CUstream_flags::CU_STREAM_NON_BLOCKING as u32;
        // SAFETY: it writes one value.
        self.device.call("create a stream", |d| unsafe {
            (d.cuStreamCreateWithPriority)(&mut raw, flags, -1)
        })?;
        Ok(Self { raw: raw as usize, ..self })
    }

    pub fn ordinal(self) -> usize {
        self.device.ordinal
    }

    /// The handle that CUDA's libraries take.
    pub fn raw(self) -> CUstream {
        self.raw as CUstream
    }

    /// Runs `work` with this stream's GPU current.
    pub fn enter<T>(self, work: impl FnOnce() -> T) -> Result<T> {
        self.device.enter(work)
    }

    /// Whether its work goes into a CUDA graph just now, and is not run.
    pub fn is_capturing(self) -> Result<bool> {
        let mut status = 0;
        // SAFETY: it writes one value.
        self.device.call("ask about a graph capture", |d| unsafe {
            (d.cuStreamIsCapturing)(self.raw(), &mut status)
        })?;
        Ok(status != 0)
    }

    /// Has later work on this stream start only after all that `other` has queued so far.
    pub fn follow_stream(self, other: Self) -> Result<()> {
        if self == other { Ok(()) } else { self.follow(&other.record()?) }
    }

    /// An event that happens once all work queued so far is done.
    pub fn record(self) -> Result<Event> {
        let mut raw = null_mut();
        let flags = CUevent_flags::CU_EVENT_DISABLE_TIMING as u32;
        // SAFETY: it writes one value.
        self.device.call("create an event", |d| unsafe { (d.cuEventCreate)(&mut raw, flags) })?;
        let event = Event { device: self.device, raw: raw as usize };
        // SAFETY: both handles are live.
        self.device.call("record an event", |d| unsafe { (d.cuEventRecord)(raw, self.raw()) })?;
        Ok(event)
    }

    /// Has later work on this stream start only after `event`. The host does not wait.
    pub fn follow(self, event: &Event) -> Result<()> {
        // SAFETY: both handles are live.
        self.device.call("order two streams", |d| unsafe {
            (d.cuStreamWaitEvent)(self.raw(), event.raw as CUevent, 0)
        })
    }
}

impl PartialEq for Stream {
    fn eq(&self, other: &Self) -> bool {
        (self.ordinal(), self.raw) == (other.ordinal(), other.raw)
    }
}

/// A point in a stream's work.
pub struct Event {
    device: &'static Device,
    raw: usize,
}

impl Event {
    /// Whether the stream has come this far.
    pub fn has_happened(&self) -> Result<bool> {
        let driver = self.device.driver;
        // SAFETY: the handle is live.
        match self.device.enter(|| unsafe { (driver.cuEventQuery)(self.raw as CUevent) })? {
            NOT_READY => Ok(false),
            status => driver.check("finish its work", status).map(|()| true),
        }
    }

    /// Has the host wait for it.
    pub fn wait(&self) -> Result<()> {
        let start = Instant::now();
        while !self.has_happened()? {
            match start.elapsed() {
                waited if waited < YIELD => std::thread::yield_now(),
                waited if waited < LONGEST_WAIT => std::thread::sleep(Duration::from_micros(50)),
                _ => {
                    let gpu = self.device.ordinal;
                    let why = format!("GPU {gpu} has been stuck for an hour; see nvidia-smi");
                    return Err(CudaError(why));
                }
            }
        }
        Ok(())
    }
}

impl Drop for Event {
    fn drop(&mut self) {
        // SAFETY: the handle is not used again. The driver keeps it for streams that still wait.
        let _ = self
            .device
            .call("free an event", |d| unsafe { (d.cuEventDestroy_v2)(self.raw as CUevent) });
    }
}
