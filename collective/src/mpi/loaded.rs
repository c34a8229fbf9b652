//! The site's `libmpi`, loaded at run time, so that rowferry builds with no MPI at all.
//!
//! Libraries differ only in their handles and a few constants. Handles are addresses of exported
//! objects in Open MPI, fixed integers in MPICH, and fixed addresses in MPI 5's standard ABI.

#![allow(unsafe_code)]

use std::ffi::{CStr, OsStr, c_char, c_int, c_void};
use std::mem::ManuallyDrop;
use std::ptr::{null_mut, without_provenance};

use libloading::os::unix::{Library, RTLD_GLOBAL, RTLD_NOW};
use rowferry_tensor::DType;

use super::binding::{Binding, EAGER_WORDS, Group, Lifecycle, Relay};
use crate::{CollectiveError, Result};

const UNDEFINED: c_int = -32766;
/// The longest text that any library writes.
const TEXT_BYTES: usize = 8192;

type In = *const c_void;
type Out = *mut c_void;

macro_rules! functions {
    ($($field:ident = $symbol:ident($($argument:ty),*);)*) => {
        struct Functions<H> {
            $($field: unsafe extern "C" fn($($argument),*) -> c_int,)*
        }

        impl<H> Functions<H> {
            fn find(library: &Library) -> Result<Self, libloading::Error> {
                // SAFETY: these are the signatures that the MPI standard gives these symbols.
                unsafe { Ok(Self { $($field: *library.get(stringify!($symbol).as_bytes())?,)* }) }
            }
        }
    };
}

functions! {
    library_version = MPI_Get_library_version(*mut c_char, *mut c_int);
    error_string = MPI_Error_string(c_int, *mut c_char, *mut c_int);
    initialized = MPI_Initialized(*mut c_int);
    finalized = MPI_Finalized(*mut c_int);
    query_thread = MPI_Query_thread(*mut c_int);
    init_thread = MPI_Init_thread(Out, Out, c_int, *mut c_int);
    finalize = MPI_Finalize();
    comm_dup = MPI_Comm_dup(H, *mut H);
    comm_split = MPI_Comm_split(H, c_int, c_int, *mut H);
    comm_free = MPI_Comm_free(*mut H);
    comm_rank = MPI_Comm_rank(H, *mut c_int);
    comm_size = MPI_Comm_size(H, *mut c_int);
    set_errhandler = MPI_Comm_set_errhandler(H, H);
    allreduce = MPI_Allreduce(In, Out, c_int, H, H, H);
    bcast = MPI_Bcast(Out, c_int, H, c_int, H);
    allgather = MPI_Allgather(In, c_int, H, Out, c_int, H, H);
    isend = MPI_Isend(In, c_int, H, c_int, c_int, H, *mut H);
    irecv = MPI_Irecv(Out, c_int, H, c_int, c_int, H, *mut H);
    alltoall = MPI_Alltoall(In, c_int, H, Out, c_int, H, H);
    get_count = MPI_Get_count(In, H, *mut c_int);
    test = MPI_Test(*mut H, *mut c_int, Out);
}

struct Constants<H> {
    world: H,
    errors_return: H,
    sum: H,
    byte: H,
    /// f32, f64, i32 and i64.
    numbers: [H; 4],
    in_place: usize,
    thread_serialized: c_int,
    thread_multiple: c_int,
}

const MPICH: Constants<c_int> = Constants {
    world: 0x4400_0000,
    errors_return: 0x5400_0001,
    sum: 0x5800_0003,
    byte: 0x4c00_010d,
    numbers: [0x4c00_040a, 0x4c00_080b, 0x4c00_0439, 0x4c00_083a],
    in_place: usize::MAX,
    thread_serialized: 2,
    thread_multiple: 3,
};

const STANDARD_ABI: Constants<usize> = Constants {
    world: 0x101,
    errors_return: 0x143,
    sum: 0x21,
    byte: 0x247,
    numbers: [0x210, 0x214, 0x250, 0x258],
    in_place: 1,
    thread_serialized: 2048,
    thread_multiple: 4096,
};

fn open_mpi(library: &Library) -> Result<Constants<usize>, libloading::Error> {
    let handle = |name: &str| {
        // SAFETY: only the symbol's address is taken.
        let symbol = unsafe { library.get::<In>(format!("ompi_mpi_{name}").as_bytes())? };
        Ok::<_, libloading::Error>(symbol.expose_provenance())
    };
    Ok(Constants {
        world: handle("comm_world")?,
        errors_return: handle("errors_return")?,
        sum: handle("op_sum")?,
        byte: handle("byte")?,
        numbers: [handle("float")?, handle("double")?, handle("int32_t")?, handle("int64_t")?],
        in_place: 1,
        thread_serialized: 2,
        thread_multiple: 3,
    })
}

/// The major version of the standard ABI, if the library follows it.
fn abi_version(library: &Library) -> Option<c_int> {
    type GetVersion = unsafe extern "C" fn(*mut c_int, *mut c_int) -> c_int;
    let mut major = -1;
    // SAFETY: this is the standard's signature, and the call is allowed before MPI has started.
    unsafe { library.get::<GetVersion>(b"MPI_Abi_get_version").ok()?(&mut major, &mut 0) };
    (major >= 0).then_some(major)
}

/// Before MPI 5, a `libmpi_abi` had the handles of a draft, and only its name tells.
fn is_named_abi(path: &OsStr) -> bool {
    let path = std::fs::canonicalize(path).unwrap_or_else(|_| path.into());
    path.file_name().is_some_and(|name| name.as_encoded_bytes().starts_with(b"libmpi_abi"))
}

fn bind(library: &Library, path: &OsStr) -> Result<Box<dyn Binding>, String> {
    let bound = match abi_version(library) {
        Some(1) => Loaded::boxed(library, STANDARD_ABI),
        None if !is_named_abi(path) => match open_mpi(library) {
            Ok(constants) => Loaded::boxed(library, constants),
            Err(_) => Loaded::boxed(library, MPICH),
        },
        _ => {
            return Err(format!(
                "{} does not have version 1 of MPI's standard ABI; use that MPI's own libmpi",
                path.display()
            ));
        }
    };
    bound.map_err(|error| error.to_string())
}

/// Opens a library, which then stays loaded for good: MPI leaves exit handlers behind.
pub(super) fn open(path: &OsStr, flags: i32) -> Result<Box<dyn Binding>, String> {
    // SAFETY: loading runs the library's initialisers, as linking to it would. Open MPI's plug-ins
    // need its symbols to be global.
    let library = unsafe { Library::open(Some(path), RTLD_NOW | RTLD_GLOBAL | flags) };
    let library = library.map_err(|error| error.to_string())?;
    let bound = bind(&library, path);
    std::mem::forget(library);
    bound
}

struct Loaded<H> {
    functions: Functions<H>,
    constants: Constants<H>,
    world: H,
    /// With their number.
    leaders: Option<(H, c_int)>,
    rank: c_int,
    size: c_int,
    is_started_here: bool,
}

/// Calls an MPI function and turns its return code into a `Result`.
macro_rules! call {
    ($self:ident.$function:ident($($argument:expr),*)) => {{
        // SAFETY: handles come from this library, and every pointer is to a live value or to a
        // buffer that holds the count passed with it.
        let code = unsafe { ($self.functions.$function)($($argument),*) };
        $self.check(stringify!($function), code)
    }};
}

impl<H: Copy + Default + Send + 'static> Loaded<H> {
    fn boxed(
        library: &Library,
        constants: Constants<H>,
    ) -> Result<Box<dyn Binding>, libloading::Error> {
        Ok(Box::new(Self {
            functions: Functions::find(library)?,
            constants,
            world: H::default(),
            leaders: None,
            rank: 0,
            size: 0,
            is_started_here: false,
        }))
    }

    fn check(&self, function: &str, code: c_int) -> Result<()> {
        if code == 0 {
            return Ok(());
        }
        // SAFETY: `text` passes a buffer of the size that MPI asks for.
        let why = text(|buffer, len| unsafe { (self.functions.error_string)(code, buffer, len) });
        Err(CollectiveError::Transport(format!("MPI failed in {function}: {why}")))
    }

    fn ranks_of(&self, group: Group) -> (H, c_int) {
        match group {
            Group::All => (self.world, self.size),
            Group::Leaders => self.leaders.expect("only a leader calls the leaders"),
        }
    }

    /// Returns the request's status once it is done.
    fn poll(&self, mut request: H, pause: &mut dyn FnMut() -> Result<()>) -> Result<[u64; 8]> {
        let mut is_done = 0;
        let mut status = [0; 8];
        loop {
            call!(self.test(&mut request, &mut is_done, status.as_mut_ptr().cast()))?;
            if is_done != 0 {
                return Ok(status);
            }
            pause()?;
        }
    }

    fn flag(&self, query: unsafe extern "C" fn(*mut c_int) -> c_int) -> c_int {
        let mut flag = 0;
        // SAFETY: each of the queries writes one integer.
        unsafe { query(&mut flag) };
        flag
    }
}

fn text(write: impl FnOnce(*mut c_char, *mut c_int) -> c_int) -> String {
    let mut buffer = vec![0u8; TEXT_BYTES + 1];
    write(buffer.as_mut_ptr().cast(), &mut 0);
    CStr::from_bytes_until_nul(&buffer).unwrap_or_default().to_string_lossy().into_owned()
}

impl<H: Copy + Default + Send + 'static> Binding for Loaded<H> {
    fn version(&self) -> String {
        // SAFETY: `text` passes a buffer of the size that MPI asks for.
        text(|buffer, len| unsafe { (self.functions.library_version)(buffer, len) })
    }

    fn state(&self) -> Lifecycle {
        if self.flag(self.functions.finalized) != 0 {
            Lifecycle::Finalized
        } else if self.flag(self.functions.initialized) != 0 {
            Lifecycle::Running {
                allows_any_thread: self.flag(self.functions.query_thread)
                    == self.constants.thread_multiple,
            }
        } else {
            Lifecycle::NotStarted
        }
    }

    fn initialize(&mut self) -> Result<bool> {
        self.is_started_here = true;
        let wanted = self.constants.thread_serialized;
        let mut provided = 0;
        call!(self.init_thread(null_mut(), null_mut(), wanted, &mut provided))?;
        Ok(provided >= wanted)
    }

    fn join(&mut self) -> Result<(usize, usize)> {
        call!(self.comm_dup(self.constants.world, &mut self.world))?;
        call!(self.set_errhandler(self.world, self.constants.errors_return))?;
        call!(self.comm_rank(self.world, &mut self.rank))?;
        call!(self.comm_size(self.world, &mut self.size))?;
        Ok((self.rank as usize, self.size as usize))
    }

    fn split_leaders(&mut self, is_leader: bool) -> Result<()> {
        let color = if is_leader { 0 } else { UNDEFINED };
        let mut leaders = H::default();
        call!(self.comm_split(self.world, color, self.rank, &mut leaders))?;
        if is_leader {
            let mut count = 0;
            call!(self.comm_size(leaders, &mut count))?;
            self.leaders = Some((leaders, count));
        }
        Ok(())
    }

    fn relay_polling(
        &mut self,
        relay: Relay,
        scratch: &mut Vec<u64>,
        pause: &mut dyn FnMut() -> Result<()>,
    ) -> Result<()> {
        let mut lent = ManuallyDrop::new(std::mem::take(scratch));
        let (known, free) = lent.split_at_mut(relay.first_free_word);
        let byte = self.constants.byte;
        let mut sending = Vec::new();
        for message in relay.messages().map(|words| &known[words]) {
            let count = size_of_val(message) as c_int;
            let receiver = relay.receiver as c_int;
            let mut request = H::default();
            let data = message.as_ptr().cast();
            call!(self.isend(data, count, byte, receiver, 0, self.world, &mut request))?;
            sending.push(request);
        }
        for room in free.chunks_mut(EAGER_WORDS) {
            let mut count = size_of_val(room) as c_int;
            let sender = relay.sender as c_int;
            let mut request = H::default();
            let data = room.as_mut_ptr().cast();
            call!(self.irecv(data, count, byte, sender, 0, self.world, &mut request))?;
            let status = self.poll(request, pause)?;
            call!(self.get_count(status.as_ptr().cast(), byte, &mut count))?;
            if (count as usize) < size_of_val(room) {
                break;
            }
        }
        for request in sending {
            self.poll(request, pause)?;
        }
        *scratch = ManuallyDrop::into_inner(lent);
        Ok(())
    }

    fn sum(&mut self, group: Group, dtype: DType, data: &mut [u8]) -> Result<()> {
        let (ranks, _) = self.ranks_of(group);
        let [f32, f64, i32, i64] = self.constants.numbers;
        let number = match dtype {
            DType::F32 => f32,
            DType::F64 => f64,
            DType::I32 => i32,
            DType::I64 => i64,
            other => unreachable!("MPI cannot sum {other}"),
        };
        let in_place = without_provenance(self.constants.in_place);
        let count = (data.len() / dtype.size()) as c_int;
        let data = data.as_mut_ptr().cast();
        call!(self.allreduce(in_place, data, count, number, self.constants.sum, ranks))
    }

    fn broadcast(&mut self, root: usize, data: &mut [u8]) -> Result<()> {
        let count = data.len() as c_int;
        let data = data.as_mut_ptr().cast();
        call!(self.bcast(data, count, self.constants.byte, root as c_int, self.world))
    }

    fn allgather(&mut self, group: Group, data: &[u8], output: &mut [u8]) -> Result<()> {
        let (ranks, size) = self.ranks_of(group);
        assert_eq!(output.len(), data.len() * size as usize);
        let count = data.len() as c_int;
        let byte = self.constants.byte;
        let input = data.as_ptr().cast();
        let output = output.as_mut_ptr().cast();
        call!(self.allgather(input, count, byte, output, count, byte, ranks))
    }

    fn all_to_all(&mut self, group: Group, data: &[u8], output: &mut [u8]) -> Result<()> {
        let (ranks, size) = self.ranks_of(group);
        assert_eq!(output.len(), data.len());
        let count = data.len() as c_int / size;
        let byte = self.constants.byte;
        let input = data.as_ptr().cast();
        let output = output.as_mut_ptr().cast();
        call!(self.alltoall(input, count, byte, output, count, byte, ranks))
    }

    fn leave(&mut self) -> Result<()> {
        if let Some((mut leaders, _)) = self.leaders.take() {
            call!(self.comm_free(&mut leaders))?;
        }
        call!(self.comm_free(&mut self.world))?;
        if self.is_started_here { call!(self.finalize()) } else { Ok(()) }
    }
}
