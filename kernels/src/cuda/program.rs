//! Compiles `kernels.cu` with NVRTC, and launches its kernels.

use std::ffi::{CStr, CString, c_char, c_int, c_void};
use std::ptr::{null, null_mut};
use std::sync::LazyLock;

use cudarc::driver::sys::CUfunction;
use cudarc::nvrtc::sys::nvrtcProgram;

use super::device::{Device, Stream};
use super::driver::driver_version;
use super::error::{CudaError, Result};
use super::library::Loaded;

const SOURCE: &str = concat!(include_str!("kernels.cu"), "\0");
const THREADS_PER_BLOCK: u32 = 256;
/// Enough to fill any GPU. Each thread of a kernel loops over the items that are left.
const MOST_BLOCKS: usize = 1 << 14;

#[derive(Clone, Copy)]
pub(super) enum Kernel {
    Pack,
    Unpack,
    Fold,
    SumRows,
}

const NAMES: [&CStr; 4] = [c"pack", c"unpack", c"fold", c"sum_rows"];

crate::c_functions! {
    struct Nvrtc {
        fn nvrtcVersion(*mut c_int, *mut c_int) -> u32;
        fn nvrtcCreateProgram(*mut nvrtcProgram, *const c_char, *const c_char, c_int, *const *const c_char, *const *const c_char) -> u32;
        fn nvrtcCompileProgram(nvrtcProgram, c_int, *const *const c_char) -> u32;
        fn nvrtcGetProgramLogSize(nvrtcProgram, *mut usize) -> u32;
        fn nvrtcGetProgramLog(nvrtcProgram, *mut c_char) -> u32;
        fn nvrtcGetCUBINSize(nvrtcProgram, *mut usize) -> u32;
        fn nvrtcGetCUBIN(nvrtcProgram, *mut c_char) -> u32;
        fn nvrtcDestroyProgram(*mut nvrtcProgram) -> u32;
    }
}

fn nvrtc() -> Result<&'static Nvrtc> {
    static NVRTC: LazyLock<Result<Nvrtc>> = LazyLock::new(|| {
        // A driver cannot load what a later major version has compiled.
        let names: &[&str] = match driver_version() {
            Ok((..=12, _)) => &["libnvrtc.so.12"],
            _ => &["libnvrtc.so.13", "libnvrtc.so.12", "libnvrtc.so"],
        };
        let library = Loaded::open("ROWFERRY_NVRTC_LIBRARY", names)?;
        let nvrtc = Nvrtc::resolve(&library)?;
        // NVRTC opens this by name, and that of the CUDA 13.0 wheel does not look in its own folder.
        let builtins = format!("libnvrtc-builtins.so.{}", nvrtc.version());
        library.open_beside("nvrtcVersion", &builtins);
        Ok(nvrtc)
    });
    NVRTC.as_ref().map_err(Clone::clone)
}

impl Nvrtc {
    fn version(&self) -> String {
        let mut major = 0;
        let mut minor = 0;
        // SAFETY: it writes two values.
        unsafe { (self.nvrtcVersion)(&mut major, &mut minor) };
        format!("{major}.{minor}")
    }
}

/// Such as `13.0`.
pub fn nvrtc_version() -> Result<String> {
    nvrtc().map(Nvrtc::version)
}

/// The machine code of all kernels for an architecture, such as 90 for `sm_90`. It needs no GPU.
pub fn compile(architecture: u32) -> Result<Vec<u8>> {
    let nvrtc = nvrtc()?;
    let mut program = null_mut();
    let target = CString::new(format!("--gpu-architecture=sm_{architecture}")).unwrap_or_default();
    // A fused multiply and add would round otherwise than the CPU's kernels do.
    let options = [target.as_ptr(), c"--fmad=false".as_ptr()];
    // SAFETY: all strings end in NUL, and each output gets as much room as NVRTC has asked for.
    let (status, mut output) = unsafe {
        let source = SOURCE.as_ptr().cast();
        (nvrtc.nvrtcCreateProgram)(&mut program, source, c"kernels.cu".as_ptr(), 0, null(), null());
        let status = (nvrtc.nvrtcCompileProgram)(program, options.len() as c_int, options.as_ptr());
        let (get_size, get) = match status {
            0 => (nvrtc.nvrtcGetCUBINSize, nvrtc.nvrtcGetCUBIN),
            _ => (nvrtc.nvrtcGetProgramLogSize, nvrtc.nvrtcGetProgramLog),
        };
        let mut size = 0;
        get_size(program, &mut size);
        let mut output = vec![0u8; size.max(1)];
        get(program, output.as_mut_ptr().cast());
        (nvrtc.nvrtcDestroyProgram)(&mut program);
        (status, output)
    };
    if status == 0 {
        return Ok(output);
    }
    output.pop();
    Err(CudaError(format!(
        "NVRTC {} cannot compile for sm_{architecture}: {}; ROWFERRY_NVRTC_LIBRARY can name another",
        nvrtc.version(),
        String::from_utf8_lossy(&output).trim()
    )))
}

/// The kernels on one GPU, in the order of [`Kernel`].
fn load(device: &Device) -> Result<Vec<usize>> {
    let code = compile(device.architecture)?;
    let mut module = null_mut();
    // SAFETY: `code` is a whole cubin.
    device.call("load the kernels", |d| unsafe {
        (d.cuModuleLoadData)(&mut module, code.as_ptr().cast())
    })?;
    let mut functions = vec![0; NAMES.len()];
    for (function, name) in functions.iter_mut().zip(NAMES) {
        let mut raw = null_mut();
        // SAFETY: the module is loaded for good.
        device.call("find a kernel", |d| unsafe {
            (d.cuModuleGetFunction)(&mut raw, module, name.as_ptr())
        })?;
        *function = raw as usize;
    }
    Ok(functions)
}

impl Stream {
    /// Compiles and loads the kernels now, if that is still to do. Loading can wait for the device,
    /// so it must not happen while a collective is in flight.
    pub fn prepare(self) -> Result<()> {
        self.kernels().map(drop)
    }

    fn kernels(self) -> Result<&'static [usize]> {
        self.device.kernels.get_or_init(|| load(self.device)).as_deref().map_err(Clone::clone)
    }

    /// Queues `kernel` for `items` items in each of `layers`. Every parameter of a kernel has 64 bits.
    ///
    /// # Safety
    /// `arguments` must be the kernel's, and all memory that they make it touch must be there.
    pub(super) unsafe fn launch(
        self,
        kernel: Kernel,
        items: usize,
        layers: u16,
        arguments: &mut [u64],
    ) -> Result<()> {
        if items == 0 || layers == 0 {
            return Ok(());
        }
        let function = self.kernels()?[kernel as usize] as CUfunction;
        let most_blocks = MOST_BLOCKS.div_ceil(layers.into());
        let blocks = items.div_ceil(THREADS_PER_BLOCK as usize).min(most_blocks) as u32;
        let mut pointers: Vec<*mut c_void> =
            arguments.iter_mut().map(|at| std::ptr::from_mut(at).cast()).collect();
        // SAFETY: the caller vouches for the arguments, which the driver copies.
        self.device.call("launch a kernel", |d| unsafe {
            (d.cuLaunchKernel)(
                function,
                blocks,
                layers.into(),
                1,
                THREADS_PER_BLOCK,
                1,
                1,
                0,
                self.raw(),
                pointers.as_mut_ptr(),
                null_mut(),
            )
        })
    }
}
