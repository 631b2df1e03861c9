//! Many blocked threads, which make later ones start on threadless donors.

use std::sync::Arc;

use arachne::sync::Semaphore;
use arachne::{JoinHandle, Runtime};

/// Its threads end when it is dropped.
pub struct Crowd {
    release: Arc<Semaphore>,
    threads: Vec<JoinHandle<()>>,
}

impl Crowd {
    /// Returns once they have all started.
    pub fn of(runtime: &Runtime, count: usize) -> Crowd {
        let [started, release] = [(); 2].map(|()| Arc::new(Semaphore::new(0)));
        let start = |_| {
            let (started, release) = (Arc::clone(&started), Arc::clone(&release));
            runtime.spawn(move || {
                started.add_permits(1);
                release.acquire().forget();
            })
        };
        let threads = (0..count).map(start).collect();
        (0..count).for_each(|_| started.acquire().forget());
        Crowd { release, threads }
    }

    pub fn on_every_live_donor(runtime: &Runtime) -> Crowd {
        Crowd::of(runtime, 1500)
    }
}

impl Drop for Crowd {
    fn drop(&mut self) {
        self.release.add_permits(self.threads.len());
        self.threads.drain(..).for_each(|thread| thread.join().unwrap());
    }
}

/// Whether the caller's pthread has no kernel thread.
pub fn is_threadless() -> bool {
    // SAFETY: all zeros is a valid set, and the call is given its size.
    unsafe {
        let mut set: libc::cpu_set_t = std::mem::zeroed();
        libc::pthread_getaffinity_np(libc::pthread_self(), size_of_val(&set), &mut set)
            == libc::ESRCH
    }
}
