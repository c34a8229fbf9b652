//! Finds and loads NVIDIA's libraries, also where pip puts them.
//!
//! cudarc's own loader panics on a missing symbol and never tries `libnccl.so.2`, so only its types
//! are used. Results are plain numbers, since a newer library may return one that no enum has.

use std::env;
use std::ffi::{CStr, OsStr, c_void};
use std::os::unix::ffi::OsStrExt;
use std::path::{Path, PathBuf};

use libloading::os::unix::{Library, RTLD_LOCAL, RTLD_NOW};

use super::error::{CudaError, Result};
use super::wheels;

/// Declares a struct of C functions that return a status, and `resolve`, which finds them all.
#[macro_export]
macro_rules! c_functions {
    ($visibility:vis struct $name:ident { $(fn $function:ident($($argument:ty),*) -> $result:ty;)* }) => {
        #[allow(non_snake_case)]
        $visibility struct $name {
            $($visibility $function: unsafe extern "C" fn($($argument),*) -> $result,)*
        }

        impl $name {
            fn resolve(library: &$crate::cuda::Loaded) -> std::result::Result<Self, $crate::cuda::CudaError> {
                // SAFETY: the declarations are those of the library's header, and it stays loaded.
                unsafe { Ok(Self { $($function: library.symbol(stringify!($function))?,)* }) }
            }
        }
    };
}

/// A library that stays loaded for good.
pub struct Loaded {
    library: &'static Library,
    /// The name or path by which it was opened.
    pub path: PathBuf,
}

impl Loaded {
    /// Opens the library that `variable` names. Without that, it tries each of `names`: the copy
    /// that is loaded already, then the loader's own search, then Python's packages.
    pub fn open(variable: &str, names: &[&str]) -> Result<Self> {
        let open = |path: &Path, flags| {
            // SAFETY: these are NVIDIA's libraries, or one that the user named.
            let library = unsafe { Library::open(Some(path), RTLD_NOW | RTLD_LOCAL | flags) };
            let library = library.map(|library| &*Box::leak(Box::new(library)));
            library.map(|library| Self { library, path: path.to_owned() })
        };
        if let Some(path) = env::var_os(variable).filter(|value| !value.is_empty()) {
            if path == "none" {
                return Err(CudaError(format!("{variable} is `none`")));
            }
            return open(path.as_ref(), 0).map_err(|why| CudaError(format!("{variable}: {why}")));
        }
        let by_name = |flags| names.iter().find_map(|name| open(name.as_ref(), flags).ok());
        let by_pip = || {
            let folders = wheels::folders();
            let paths = folders.iter().flat_map(|at| names.iter().map(move |name| at.join(name)));
            paths.filter(|path| path.exists()).find_map(|path| open(&path, 0).ok())
        };
        let missing =
            || CudaError(format!("{} was not found; {variable} can give its path", names[0]));
        by_name(libc::RTLD_NOLOAD).or_else(|| by_name(0)).or_else(by_pip).ok_or_else(missing)
    }

    /// Loads `name` for good, if it lies in the folder of the file that defines `symbol`.
    pub(super) fn open_beside(&self, symbol: &str, name: &str) {
        // SAFETY: any symbol is an address, which `dladdr` takes to its file's name or to nothing.
        unsafe {
            let mut found: libc::Dl_info = std::mem::zeroed();
            if let Ok(address) = self.symbol::<*const c_void>(symbol)
                && libc::dladdr(address, &mut found) != 0
            {
                let file = Path::new(OsStr::from_bytes(CStr::from_ptr(found.dli_fname).to_bytes()));
                let path = file.with_file_name(name);
                std::mem::forget(Library::open(Some(&path), RTLD_NOW | RTLD_LOCAL));
            }
        }
    }

    /// # Safety
    /// `T` must be the symbol's type.
    pub unsafe fn symbol<T: Copy>(&self, name: &str) -> Result<T> {
        // SAFETY: the caller vouches for the type.
        let symbol = unsafe { self.library.get::<T>(name.as_bytes()) };
        let too_old =
            |_| CudaError(format!("{} lacks {name}; install a newer one", self.path.display()));
        symbol.map(|symbol| *symbol).map_err(too_old)
    }
}
