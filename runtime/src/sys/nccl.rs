//! NCCL, loaded at run time. The declarations follow `nccl.h`, whose C interface is stable within version 2.
//!
//! libtorch's CUDA library has loaded it already, so asking for its name gives that copy. A call only queues
//! work on the current stream: the caller keeps the tensors until that stream has done it.

use std::ffi::{CStr, c_char, c_int, c_void};
use std::sync::atomic::{AtomicPtr, Ordering::SeqCst};
use std::sync::{Mutex, OnceLock};
use std::time::Duration;
use std::{mem, ptr, thread};

use tch::{Kind, Tensor};

use super::Exchange;
use super::inspect::inspect;
use super::stream::{self, Stream};
use crate::device::AnyDevice;
use crate::error::{Error, ErrorKind, Result};
use crate::locked::Locked;

/// The first version with `ncclGetLastError`, as `ncclGetVersion` counts.
const OLDEST: c_int = 2_13_00;

/// `ncclSum`.
const SUM: c_int = 0;

type Comm = *mut c_void;
type Buffer = *mut c_void;
type RawStream = *mut c_void;

/// What the members of a new group share to find each other.
#[derive(Clone, Copy)]
#[repr(C)]
pub(crate) struct UniqueId(pub [u8; 128]);

macro_rules! library {
    ($($field:ident = $name:literal($($argument:ty),*) -> $result:ty;)*) => {
        struct Library {
            $($field: unsafe extern "C" fn($($argument),*) -> $result,)*
        }

        impl Library {
            fn open() -> Result<Self> {
                // SAFETY: the names are C strings, and each field has the type that `nccl.h` declares.
                // The library is never closed.
                unsafe {
                    let found = |address: *mut c_void| match address.is_null() {
                        true => Err(failure(&CStr::from_ptr(libc::dlerror()).to_string_lossy())),
                        false => Ok(address),
                    };
                    let library = found(libc::dlopen(c"libnccl.so.2".as_ptr(), libc::RTLD_LAZY))?;
                    Ok(Self { $($field: mem::transmute_copy(&found(libc::dlsym(library, $name.as_ptr()))?),)* })
                }
            }
        }
    };
}

library! {
    version = c"ncclGetVersion"(&mut c_int) -> c_int;
    error_string = c"ncclGetErrorString"(c_int) -> *const c_char;
    last_error = c"ncclGetLastError"(Comm) -> *const c_char;
    unique_id = c"ncclGetUniqueId"(&mut UniqueId) -> c_int;
    init_rank = c"ncclCommInitRank"(*mut Comm, c_int, UniqueId, c_int) -> c_int;
    async_error = c"ncclCommGetAsyncError"(Comm, &mut c_int) -> c_int;
    abort = c"ncclCommAbort"(Comm) -> c_int;
    group_start = c"ncclGroupStart"() -> c_int;
    group_end = c"ncclGroupEnd"() -> c_int;
    all_reduce = c"ncclAllReduce"(Buffer, Buffer, usize, c_int, c_int, Comm, RawStream) -> c_int;
    reduce = c"ncclReduce"(Buffer, Buffer, usize, c_int, c_int, c_int, Comm, RawStream) -> c_int;
    broadcast = c"ncclBroadcast"(Buffer, Buffer, usize, c_int, c_int, Comm, RawStream) -> c_int;
}

pub(super) fn failure(message: &str) -> Error {
    Error::new(ErrorKind::Replica, format!("NCCL: {message}"))
}

fn library() -> Result<&'static Library> {
    static LIBRARY: OnceLock<Result<Library>> = OnceLock::new();
    LIBRARY.get_or_init(Library::open).as_ref().map_err(Error::clone)
}

impl Library {
    fn check(&self, code: c_int) -> Result<()> {
        if code == 0 {
            return Ok(());
        }
        // SAFETY: both return a static C string, and the second ignores its argument.
        let [name, detail] = unsafe {
            [(self.error_string)(code), (self.last_error)(ptr::null_mut())]
                .map(|text| CStr::from_ptr(text).to_string_lossy())
        };
        Err(failure(format!("{name}. {detail}").trim_end_matches([' ', '.', '\n'])))
    }

    /// Has `calls` take effect together, as one thread's calls for several cards must.
    fn grouped(&self, calls: impl FnOnce() -> Result<()>) -> Result<()> {
        // SAFETY: both only count this thread's groups, and start what was called in between.
        self.check(unsafe { (self.group_start)() })?;
        // SAFETY: as above.
        calls().and(self.check(unsafe { (self.group_end)() }))
    }
}

/// The version of the library, if it is one that can be used.
pub(crate) fn version() -> Result<String> {
    let (library, mut code) = (library()?, 0);
    // SAFETY: it only writes the number.
    library.check(unsafe { (library.version)(&mut code) })?;
    if code < OLDEST {
        return Err(failure("it is older than 2.13"));
    }
    Ok(format!("{}.{}.{}", code / 10000, code / 100 % 100, code % 100))
}

/// The id for a new group. This process listens for its members.
pub(crate) fn unique_id() -> Result<UniqueId> {
    let (library, mut id) = (version().and(library())?, UniqueId([0; 128]));
    // SAFETY: it only writes the id.
    library.check(unsafe { (library.unique_id)(&mut id) }).map(|()| id)
}

/// This process's members of one group, each on a card of its own.
pub(crate) struct Communicators {
    /// Each one's card, and its communicator until that is aborted.
    members: Vec<(usize, AtomicPtr<c_void>)>,
    /// Held during a call, since NCCL takes one thread at a time.
    calling: Mutex<()>,
}

impl Communicators {
    /// Joins `cards` to a group of `size`, as the members from `first` on. It blocks until all members have
    /// come, however long that is. Each card must have a context, or libtorch would only note that it is current.
    pub(super) fn join(id: UniqueId, cards: &[usize], first: usize, size: usize) -> Result<Self> {
        let library = version().and(library())?;
        let members = Vec::from_iter(cards.iter().map(|&card| (card, AtomicPtr::default())));
        let mut init = members.iter().zip(first..).map(|((card, comm), member)| {
            // SAFETY: NCCL writes a communicator to `comm` by the end of the group, which `members` outlives.
            let init = || unsafe { (library.init_rank)(comm.as_ptr(), size as _, id, member as _) };
            library.check(stream::adopting(AnyDevice::Cuda(*card), &[], init)?)
        });
        library.grouped(|| init.try_for_each(|outcome| outcome))?;
        Ok(Self { members, calling: Mutex::default() })
    }

    /// Queues an exchange of `tensors`, which are alike and contiguous, one on each member's card.
    pub fn start(&self, tensors: &[Tensor], exchange: Exchange) -> Result<()> {
        let (library, mut calls) = (library()?, Vec::new());
        assert_eq!(tensors.len(), self.members.len());
        for (tensor, &(card, _)) in tensors.iter().zip(&self.members) {
            let meta = inspect(tensor)?;
            assert!(meta.contiguous && !meta.hollow && meta.device()? == AnyDevice::Cuda(card));
            let (kind, count) = (meta.kind()?, meta.elements as usize);
            // The numbers are those of `ncclDataType_t`.
            let (dtype, count) = match (exchange, kind) {
                (Exchange::From(_), _) => (1, count * kind.elt_size_in_bytes()),
                (_, Kind::Half) => (6, count),
                (_, Kind::Float) => (7, count),
                (_, Kind::Double) => (8, count),
                (_, Kind::BFloat16) => (9, count),
                _ => return Err(failure(&format!("it cannot sum {kind:?}"))),
            };
            calls.push((meta.data.cast(), count, dtype, Stream::current(card)?.native()?));
        }
        let _calling = self.calling.locked();
        let call = |((_, comm), &(data, count, dtype, stream)): (&(_, AtomicPtr<c_void>), &_)| {
            let comm = Some(comm.load(SeqCst)).filter(|comm| !comm.is_null());
            let comm = comm.ok_or_else(|| failure("the group has been aborted"))?;
            // SAFETY: the communicator is live, and its card has the stream and that many elements.
            library.check(unsafe {
                match exchange {
                    Exchange::Sum => {
                        (library.all_reduce)(data, data, count, dtype, SUM, comm, stream)
                    }
                    Exchange::SumTo(root) => {
                        (library.reduce)(data, data, count, dtype, SUM, root as _, comm, stream)
                    }
                    Exchange::From(root) => {
                        (library.broadcast)(data, data, count, dtype, root as _, comm, stream)
                    }
                }
            })
        };
        // NCCL returns to the card that was current, which would start a context there.
        stream::adopting(AnyDevice::Cuda(self.members[0].0), &[], || {
            library.grouped(|| self.members.iter().zip(&calls).try_for_each(call))
        })?
    }

    /// Fails if NCCL has found that queued work cannot end, as when another member's process has died.
    pub fn check(&self) -> Result<()> {
        let (library, Ok(_calling)) = (library()?, self.calling.try_lock()) else { return Ok(()) };
        let live = self.members.iter().map(|member| member.1.load(SeqCst));
        live.filter(|comm| !comm.is_null()).try_for_each(|comm| {
            let mut code = 0;
            // SAFETY: the communicator is live.
            library.check(unsafe { (library.async_error)(comm, &mut code) })?;
            library.check(code)
        })
    }

    /// Ends the group. Queued work ends too, and leaves any contents in its tensors.
    pub fn abort(&self) {
        // A call that lasts is waiting to connect to a member that will not come, and only this ends it.
        let try_lock = |_| {
            self.calling.try_lock().inspect_err(|_| thread::sleep(Duration::from_millis(10))).ok()
        };
        let _calling = (0..200).find_map(try_lock);
        for (card, comm) in &self.members {
            let comm = comm.swap(ptr::null_mut(), SeqCst);
            if let (Ok(library), false) = (library(), comm.is_null()) {
                // SAFETY: the communicator is live, and no later call can find it.
                let abort = || unsafe { (library.abort)(comm) };
                let _ = stream::adopting(AnyDevice::Cuda(*card), &[], abort);
            }
        }
    }
}

impl Drop for Communicators {
    fn drop(&mut self) {
        self.abort();
    }
}
