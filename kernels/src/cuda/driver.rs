//! The CUDA driver's functions, and the devices that it shows.

use std::ffi::{CStr, c_char, c_int, c_uchar, c_uint, c_void};
use std::sync::LazyLock;

use cudarc::driver::sys::{
    CUcontext, CUdevice, CUdevice_attribute, CUdeviceptr, CUevent, CUfunction, CUmemPool_attribute,
    CUmemPoolProps, CUmemoryPool, CUmodule, CUresult, CUstream, CUstreamCaptureMode, CUuuid,
};

use super::error::{CudaError, Result};
use super::library::Loaded;

crate::c_functions! {
    pub(super) struct Driver {
        fn cuInit(c_uint) -> u32;
        fn cuGetErrorString(u32, *mut *const c_char) -> u32;
        fn cuDriverGetVersion(*mut c_int) -> u32;
        fn cuDeviceGetCount(*mut c_int) -> u32;
        fn cuDeviceGet(*mut CUdevice, c_int) -> u32;
        fn cuDeviceGetName(*mut c_char, c_int, CUdevice) -> u32;
        fn cuDeviceGetUuid_v2(*mut CUuuid, CUdevice) -> u32;
        fn cuDeviceGetAttribute(*mut c_int, CUdevice_attribute, CUdevice) -> u32;
        fn cuMemPoolCreate(*mut CUmemoryPool, *const CUmemPoolProps) -> u32;
        fn cuMemPoolSetAttribute(CUmemoryPool, CUmemPool_attribute, *mut c_void) -> u32;
        fn cuDevicePrimaryCtxRetain(*mut CUcontext, CUdevice) -> u32;
        fn cuCtxPushCurrent_v2(CUcontext) -> u32;
        fn cuCtxPopCurrent_v2(*mut CUcontext) -> u32;
        fn cuStreamCreateWithPriority(*mut CUstream, c_uint, c_int) -> u32;
        fn cuStreamWaitEvent(CUstream, CUevent, c_uint) -> u32;
        fn cuStreamIsCapturing(CUstream, *mut u32) -> u32;
        fn cuThreadExchangeStreamCaptureMode(*mut CUstreamCaptureMode) -> u32;
        fn cuEventCreate(*mut CUevent, c_uint) -> u32;
        fn cuEventRecord(CUevent, CUstream) -> u32;
        fn cuEventQuery(CUevent) -> u32;
        fn cuEventDestroy_v2(CUevent) -> u32;
        fn cuMemAllocFromPoolAsync(*mut CUdeviceptr, usize, CUmemoryPool, CUstream) -> u32;
        fn cuMemFreeAsync(CUdeviceptr, CUstream) -> u32;
        fn cuMemHostAlloc(*mut *mut c_void, usize, c_uint) -> u32;
        fn cuMemsetD8Async(CUdeviceptr, c_uchar, usize, CUstream) -> u32;
        fn cuMemcpyHtoDAsync_v2(CUdeviceptr, *const c_void, usize, CUstream) -> u32;
        fn cuMemcpyDtoHAsync_v2(*mut c_void, CUdeviceptr, usize, CUstream) -> u32;
        fn cuMemcpyDtoDAsync_v2(CUdeviceptr, CUdeviceptr, usize, CUstream) -> u32;
        fn cuModuleLoadData(*mut CUmodule, *const c_void) -> u32;
        fn cuModuleGetFunction(*mut CUfunction, CUmodule, *const c_char) -> u32;
        fn cuLaunchKernel(CUfunction, c_uint, c_uint, c_uint, c_uint, c_uint, c_uint, c_uint, CUstream, *mut *mut c_void, *mut *mut c_void) -> u32;
    }
}

pub(super) const NOT_READY: u32 = CUresult::CUDA_ERROR_NOT_READY as u32;

pub(super) fn driver() -> Result<&'static Driver> {
    static DRIVER: LazyLock<Result<Driver>> = LazyLock::new(|| {
        let driver = Driver::resolve(&Loaded::open("ROWFERRY_CUDA_LIBRARY", &["libcuda.so.1"])?)?;
        // SAFETY: it takes no pointer.
        driver.check("start the driver", unsafe { (driver.cuInit)(0) }).map(|()| driver)
    });
    DRIVER.as_ref().map_err(Clone::clone)
}

impl Driver {
    pub(super) fn check(&self, what: &str, status: u32) -> Result<()> {
        if status == 0 {
            return Ok(());
        }
        let mut text = std::ptr::null();
        // SAFETY: the driver leaves `text` null, or points it at a static string.
        let text = unsafe {
            (self.cuGetErrorString)(status, &mut text);
            if text.is_null() { c"unknown error" } else { CStr::from_ptr(text) }
        };
        Err(CudaError(format!("CUDA cannot {what}: {} ({status})", text.to_string_lossy())))
    }

    pub(super) fn device(&self, ordinal: usize) -> Result<CUdevice> {
        let mut device = 0;
        let number = ordinal.try_into().unwrap_or(c_int::MAX);
        // SAFETY: it writes one value.
        let status = unsafe { (self.cuDeviceGet)(&mut device, number) };
        self.check(&format!("find GPU {ordinal}"), status).map(|()| device)
    }

    /// Such as 90 for `sm_90`.
    pub(super) fn architecture(&self, device: CUdevice) -> Result<u32> {
        use CUdevice_attribute::{
            CU_DEVICE_ATTRIBUTE_COMPUTE_CAPABILITY_MAJOR as MAJOR,
            CU_DEVICE_ATTRIBUTE_COMPUTE_CAPABILITY_MINOR as MINOR,
        };
        let mut architecture = 0;
        for attribute in [MAJOR, MINOR] {
            let mut digit = 0;
            // SAFETY: it writes one value.
            let status = unsafe { (self.cuDeviceGetAttribute)(&mut digit, attribute, device) };
            self.check("describe a GPU", status)?;
            architecture = 10 * architecture + digit as u32;
        }
        Ok(architecture)
    }
}

#[derive(Clone, Debug)]
pub struct Description {
    pub name: String,
    /// The same in every process that sees this GPU, whatever number it has there.
    pub uuid: String,
    pub architecture: u32,
}

/// The GPUs that `CUDA_VISIBLE_DEVICES` leaves, in its order. It takes no memory on any.
pub fn devices() -> Result<Vec<Description>> {
    let driver = driver()?;
    let mut count = 0;
    // SAFETY: it writes one value.
    driver.check("count the GPUs", unsafe { (driver.cuDeviceGetCount)(&mut count) })?;
    let describe = |ordinal| {
        let device = driver.device(ordinal)?;
        let mut name = [0u8; 256];
        let mut uuid = CUuuid { bytes: [0; 16] };
        // SAFETY: each writes no more than it is given.
        unsafe {
            let status = (driver.cuDeviceGetName)(name.as_mut_ptr().cast(), 255, device);
            driver.check("name a GPU", status)?;
            driver.check("name a GPU", (driver.cuDeviceGetUuid_v2)(&mut uuid, device))?;
        }
        let name = CStr::from_bytes_until_nul(&name).unwrap_or_default();
        Ok(Description {
            name: name.to_string_lossy().into_owned(),
            uuid: format!("{:032x}", u128::from_be_bytes(bytemuck::cast(uuid.bytes))),
            architecture: driver.architecture(device)?,
        })
    };
    (0..count as usize).map(describe).collect()
}

/// The newest CUDA that the driver runs, as its major and minor version.
pub fn driver_version() -> Result<(i32, i32)> {
    let driver = driver()?;
    let mut version = 0;
    // SAFETY: it writes one value.
    driver.check("tell its version", unsafe { (driver.cuDriverGetVersion)(&mut version) })?;
    Ok((version / 1000, version % 1000 / 10))
}

/// For a thread of our own. By default, its queries would invalidate any thread's graph capture.
pub fn ignore_other_threads_captures() -> Result<()> {
    let driver = driver()?;
    let mut mode = CUstreamCaptureMode::CU_STREAM_CAPTURE_MODE_THREAD_LOCAL;
    // SAFETY: it reads and writes one value.
    let status = unsafe { (driver.cuThreadExchangeStreamCaptureMode)(&mut mode) };
    driver.check("set a thread's capture mode", status)
}
