//! What is shared with the rest of the process, or was inherited, is left as it was.

use std::io::{self, Write};
use std::os::fd::AsFd;
use std::time::Duration;

use arachne::io::Waitable;
use arachne::net::UnixStream;
use arachne::signal::{Signal, Signals};
use nix::fcntl::{FcntlArg, fcntl};
use nix::sys::resource::{Resource, getrlimit, setrlimit};
use nix::sys::signal::{SIGTERM, SigSet, kill};
use socket2::SockRef;
use support::child::isolated;
use support::fixed;

fn is_nonblocking(fd: impl AsFd) -> bool {
    fcntl(fd, FcntlArg::F_GETFL).unwrap() & libc::O_NONBLOCK != 0
}

#[test]
fn a_descriptor_blocks_again_once_its_last_wrapper_is_dropped() {
    let (reader, _writer) = io::pipe().unwrap();
    for first_to_go in [0, 1] {
        let mut wrappers = [(); 2].map(|()| Waitable::new(reader.try_clone().unwrap()).ok());
        wrappers[first_to_go] = None;
        assert!(is_nonblocking(&reader));
        drop(wrappers);
        assert!(!is_nonblocking(&reader));
    }
}

#[test]
fn dropping_a_clone_leaves_the_linger_time() {
    let ((socket, _peer), time) = (UnixStream::pair().unwrap(), Some(Duration::from_secs(5)));
    SockRef::from(&socket).set_linger(time).unwrap();
    fixed(1).run(|| drop(socket.try_clone()));
    assert_eq!(SockRef::from(&socket).linger().unwrap(), time);
}

#[test]
fn a_signal_that_the_launcher_blocked_is_heard_and_stays_blocked() {
    // The child inherits this thread's mask.
    SigSet::from(SIGTERM).thread_block().unwrap();
    isolated(&[], || {
        let signals = Signals::termination().unwrap();
        kill(nix::unistd::getpid(), SIGTERM).unwrap();
        assert_eq!(signals.recv().unwrap(), Signal::Terminate);
        assert!(SigSet::thread_get_mask().unwrap().contains(SIGTERM));
    });
}

#[test]
fn an_open_socket_is_read_while_no_descriptor_is_free() {
    isolated(&[], || {
        let (near, far) = UnixStream::pair().unwrap();
        setrlimit(Resource::RLIMIT_NOFILE, 3, getrlimit(Resource::RLIMIT_NOFILE).unwrap().1)
            .unwrap();
        std::thread::spawn(move || {
            (std::thread::sleep(Duration::from_millis(1500)), (&far).write(b"x"))
        });
        assert_eq!(arachne::wait(near.read_async(&mut [0])).unwrap(), 1);
    });
}
