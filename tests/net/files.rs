//! Files, and descriptors that are not sockets.

use std::io::{self, ErrorKind, Read, Seek, Write};
use std::os::unix::fs::FileExt;
use std::time::Duration;

use arachne::fs::{self, File};
use arachne::io::Waitable;
use arachne::wait;
use nix::fcntl::PosixFadviseAdvice::POSIX_FADV_DONTNEED;
use nix::fcntl::posix_fadvise;
use nix::sys::statfs::{EXT4_SUPER_MAGIC, fstatfs};
use support::process::kernel_thread;
use support::{fixed, message, serial};

#[test]
fn files_work_in_both_forms_and_fail_as_std_does() {
    let folder = tempfile::tempdir().unwrap();
    let [path, other] = ["a", "b"].map(|name| folder.path().join(name));
    fixed(1).run(|| {
        assert_eq!(File::open(&path).unwrap_err().kind(), ErrorKind::NotFound);
        let mut options = std::fs::File::options();
        let mut file = File::open_with(&path, options.read(true).write(true).create(true)).unwrap();
        file.write_all(b"warp ").and_then(|()| wait(file.write_all_async("weft"))).unwrap();
        file.rewind().and_then(|()| file.sync_all()).unwrap();
        assert_eq!(io::read_to_string(&file).unwrap(), "warp weft");
        wait(file.write_all_at_async("W", 5)).unwrap();
        assert_eq!(wait(file.read_at_async(usize::MAX, 5)).unwrap(), b"Weft");
        wait(fs::rename_async(&path, &other)).unwrap();
        assert_eq!(fs::read_dir(folder.path()).unwrap()[0].path(), other);
        assert_eq!(wait(fs::read_async(&path)).unwrap_err().kind(), ErrorKind::NotFound);
    });
    assert_eq!(fs::read_to_string(&other).unwrap(), "warp Weft");
    assert_eq!(wait(fs::read_async(&other)).unwrap(), b"warp Weft");
}

#[test]
fn a_read_is_whole_however_much_of_it_is_cached_and_needs_no_pool_if_all_is() {
    let bytes: Vec<u8> = (0..200_001u32).map(|at| (at % 251) as u8).collect();
    let mut on_disk = tempfile::NamedTempFile::new_in(env!("CARGO_TARGET_TMPDIR")).unwrap();
    on_disk.write_all(&bytes).and_then(|()| on_disk.as_file().sync_all()).unwrap();
    let is_ext4 = fstatfs(&on_disk).unwrap().filesystem_type() == EXT4_SUPER_MAGIC;
    let is_new_kernel = std::fs::read("/proc/sys/kernel/osrelease").unwrap()[0] >= b'6';
    for cached in [1 << 20, 1 << 16, 0] {
        let (runtime, file) = (fixed(1), File::from(on_disk.reopen().unwrap()));
        let evict = || posix_fadvise(&file, cached, 0, POSIX_FADV_DONTNEED).unwrap();
        runtime.run(|| {
            let mut buffer = vec![0; 250_000];
            evict();
            assert_eq!((&file).read(&mut buffer).unwrap(), bytes.len());
            assert!(buffer.starts_with(&bytes) && (&file).read(&mut buffer).unwrap() == 0);
            evict();
            assert_eq!(file.read_at(&mut buffer, 5).unwrap(), bytes.len() - 5);
            assert!(buffer.starts_with(&bytes[5..]));
            evict();
            assert!(wait(file.read_at_async(250_000, 7)).unwrap() == bytes[7..]);
        });
        if cached == 1 << 20 && is_ext4 && is_new_kernel {
            assert_eq!(runtime.metrics().blocking_threads(), 0);
        }
        assert!(file.read_at(&mut [0], u64::MAX).is_err(), "no offset stands for the cursor");
    }
}

#[test]
fn threads_that_share_a_cursor_each_read_whole_records() {
    let mut on_disk = tempfile::NamedTempFile::new_in(env!("CARGO_TARGET_TMPDIR")).unwrap();
    (0..=255).for_each(|record| on_disk.write_all(&[record; 5000]).unwrap());
    on_disk.as_file().sync_all().unwrap();
    let file = File::from(on_disk.reopen().unwrap());
    posix_fadvise(&file, 1 << 16, 0, POSIX_FADV_DONTNEED).unwrap();
    let read_half = || {
        for mut record in std::iter::repeat_n([0; 5000], 128) {
            assert_eq!((&file).read(&mut record).unwrap(), 5000);
            assert!(record.iter().all(|&byte| byte == record[0]));
        }
    };
    fixed(1).run(|| arachne::scope(|scope| (0..2).for_each(|_| drop(scope.spawn(read_half)))));
}

#[test]
fn a_file_call_that_blocks_holds_up_no_neighbour() {
    let folder = tempfile::tempdir().unwrap();
    let path = folder.path().join("fifo");
    nix::unistd::mkfifo(&path, nix::sys::stat::Mode::S_IRWXU).unwrap();
    serial().run(|| {
        arachne::scope(|scope| {
            scope.spawn(|| fs::write(&path, "silk").unwrap());
            assert_eq!(fs::read_to_string(&path).unwrap(), "silk");
        });
    });
}

#[test]
fn a_lent_closure_runs_off_the_worker_passes_on_its_panic_and_still_runs_at_shutdown() {
    let runtime = fixed(1);
    runtime.run(|| {
        assert_ne!(arachne::run_blocking(kernel_thread), kernel_thread());
        let panic = std::panic::catch_unwind(|| arachne::run_blocking(|| panic!("frayed")));
        assert_eq!(message(&*panic.unwrap_err()), "frayed");
    });
    let (started, has_started) = std::sync::mpsc::channel();
    let last = runtime.spawn(move || {
        started.send(()).unwrap();
        while arachne::run_blocking(kernel_thread) != kernel_thread() {}
    });
    has_started.recv().unwrap();
    runtime.shutdown_timeout(support::PATIENCE);
    assert!(last.join().is_ok());
}

#[test]
fn a_pipe_is_waitable_and_a_regular_file_is_refused() {
    fixed(1).run(|| {
        let (reader, writer) = io::pipe().unwrap();
        let (mut reader, writer) = (Waitable::new(reader).unwrap(), Waitable::new(writer).unwrap());
        let timed =
            reader.read_with_timeout(Duration::from_millis(2), |mut pipe| pipe.read(&mut [0]));
        assert_eq!(timed.unwrap_err().kind(), ErrorKind::WouldBlock);
        let sent = crate::noise(6, 1 << 20);
        arachne::scope(|scope| {
            scope.spawn(|| { writer }.write_all(&sent).unwrap());
            let mut received = Vec::new();
            reader.readable().and_then(|()| reader.read_to_end(&mut received)).unwrap();
            assert!(received == sent);
        });
        let refusal = Waitable::new(tempfile::tempfile().unwrap()).unwrap_err();
        assert!(refusal.to_string().contains("arachne::fs"));
    });
}
