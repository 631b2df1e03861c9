//! The system calls and the shared mapping that need `unsafe`.
//!
//! # Rules
//! - **A1.** A system call receives only pointers to live values of the type and size that its
//!   manual page asks for, and a descriptor that it returns has no other owner.
//! - **A2.** Shared memory is mapped only from a file that is sealed against shrinking, and is
//!   used only as atomics, for which every bit pattern is valid.
//! - **A3.** A forked child makes only calls that are async-signal-safe, unless its parent had one thread.

#![allow(unsafe_code)]

#[cfg(feature = "daemon")]
mod for_daemon;
#[cfg(feature = "daemon")]
pub(crate) mod launch;
pub(crate) mod scheduling;
pub(crate) mod seccomp;

use std::io::{self, IoSlice, IoSliceMut};
use std::os::fd::{AsFd, AsRawFd, BorrowedFd, FromRawFd, OwnedFd, RawFd};
use std::ptr::{self, NonNull};
use std::sync::atomic::AtomicU64;

use nix::fcntl::{FcntlArg, SealFlag, fcntl};
use nix::sys::socket::{ControlMessage, ControlMessageOwned, MsgFlags, recvmsg, sendmsg};

#[cfg(feature = "daemon")]
pub(crate) use self::for_daemon::*;
use crate::CpuList;
use crate::cpus::Bits;

/// A shared mapping, seen as atomic words that another process may change at any time.
pub(crate) struct SharedWords(NonNull<[AtomicU64]>);

// SAFETY: A2; the mapping is a slice of atomics.
unsafe impl Send for SharedWords {}
// SAFETY: A2; the mapping is a slice of atomics.
unsafe impl Sync for SharedWords {}

impl SharedWords {
    pub(crate) fn map(file: BorrowedFd<'_>, words: usize) -> io::Result<SharedWords> {
        let (bytes, seals) = (words * size_of::<u64>(), fcntl(file, FcntlArg::F_GET_SEALS)?);
        if seals & SealFlag::F_SEAL_SHRINK.bits() == 0
            || nix::sys::stat::fstat(file)?.st_size < bytes as i64
        {
            return Err(io::Error::other("the shared file is too small, or not sealed"));
        }
        let access = libc::PROT_READ | libc::PROT_WRITE;
        // SAFETY: A1; the kernel picks an unused address.
        let start = unsafe {
            libc::mmap(ptr::null_mut(), bytes, access, libc::MAP_SHARED, file.as_raw_fd(), 0)
        };
        let start = NonNull::new(start).filter(|start| start.as_ptr() != libc::MAP_FAILED);
        Ok(SharedWords(NonNull::slice_from_raw_parts(
            start.ok_or_else(io::Error::last_os_error)?.cast(),
            words,
        )))
    }

    #[inline]
    pub(crate) fn words(&self) -> &[AtomicU64] {
        // SAFETY: A2; the memory stays mapped until `self` is dropped.
        unsafe { self.0.as_ref() }
    }
}

impl Drop for SharedWords {
    fn drop(&mut self) {
        // SAFETY: A1; this value owns the mapping.
        unsafe { libc::munmap(self.0.as_ptr().cast(), size_of_val(self.words())) };
    }
}

/// Sends one message with `files` attached. It never blocks, and never raises `SIGPIPE`.
pub(crate) fn send(socket: impl AsFd, message: &[u8], files: &[RawFd]) -> io::Result<()> {
    let rights = [ControlMessage::ScmRights(files)];
    let control = if files.is_empty() { &[][..] } else { &rights };
    let flags = MsgFlags::MSG_DONTWAIT | MsgFlags::MSG_NOSIGNAL;
    sendmsg::<()>(socket.as_fd().as_raw_fd(), &[IoSlice::new(message)], control, flags, None)?;
    Ok(())
}

/// Receives one message and up to two descriptors. Only a client calls it: the daemon accepts none.
pub(crate) fn receive_with_files(
    socket: BorrowedFd<'_>,
    buffer: &mut [u8],
) -> io::Result<(usize, Vec<OwnedFd>)> {
    let (mut control, mut parts) = (nix::cmsg_space!([RawFd; 2]), [IoSliceMut::new(buffer)]);
    let message = recvmsg::<()>(
        socket.as_raw_fd(),
        &mut parts,
        Some(&mut control),
        MsgFlags::MSG_CMSG_CLOEXEC,
    )?;
    let mut files = Vec::new();
    for part in message.cmsgs()? {
        if let ControlMessageOwned::ScmRights(received) = part {
            // SAFETY: A1.
            files.extend(received.into_iter().map(|file| unsafe { OwnedFd::from_raw_fd(file) }));
        }
    }
    Ok((message.bytes, files))
}

/// As `fork`, but no signal tells of the child's end, and only a wait with `__WCLONE` finds it.
///
/// # Safety
/// The child keeps to A3.
unsafe fn fork_unseen() -> io::Result<i32> {
    // SAFETY: A1; with no flags, the child has its own copy of the stack.
    let pid = unsafe { libc::syscall(libc::SYS_clone, 0usize, 0usize, 0usize, 0usize, 0usize) };
    Ok(nix::errno::Errno::result(pid)? as i32)
}

/// A thread's affinity mask. Thread 0 is the caller.
pub(crate) fn affinity(thread: i32) -> io::Result<CpuList> {
    // The kernel refuses a buffer that is smaller than its own mask, which can have 8,192 bits.
    let mut words = [0u64; 128];
    // SAFETY: A1.
    let result = unsafe {
        libc::syscall(libc::SYS_sched_getaffinity, thread, size_of_val(&words), &raw mut words)
    };
    if result < 0 {
        Err(io::Error::last_os_error())
    } else {
        Ok(CpuList(Bits(std::array::from_fn(|at| words[at]))))
    }
}

pub(crate) fn set_affinity(thread: i32, cpus: &CpuList) -> io::Result<()> {
    let words = &cpus.0.0;
    // SAFETY: A1.
    let result = unsafe {
        libc::syscall(libc::SYS_sched_setaffinity, thread, size_of_val(words), words.as_ptr())
    };
    if result < 0 { Err(io::Error::last_os_error()) } else { Ok(()) }
}
