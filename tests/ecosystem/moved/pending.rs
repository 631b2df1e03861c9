//! Futures that a sequence polls by hand, so that it can drop each at any point.

use std::fmt::Debug;
use std::pin::Pin;
use std::sync::Arc;
use std::sync::atomic::{AtomicBool, Ordering::SeqCst};
use std::task::{Context, Poll, Wake, Waker};

use fastrand::Rng;
use futures::FutureExt;

#[derive(Default)]
pub(super) struct Log(pub(super) Vec<String>);

impl Log {
    pub(super) fn add(&mut self, what: &str, value: impl Debug) {
        self.0.push(format!("{what}: {value:?}"));
    }
}

/// The budgets differ, so they are kept out of it.
pub(super) fn poll_once<T>(future: impl Future<Output = T>) -> Option<T> {
    tokio::task::unconstrained(future).now_or_never()
}

struct IsWoken(AtomicBool);

impl Wake for IsWoken {
    fn wake(self: Arc<Self>) {
        self.0.store(true, SeqCst);
    }
}

struct Entry<'a, T> {
    step: usize,
    future: Pin<Box<dyn Future<Output = T> + 'a>>,
    is_woken: Arc<IsWoken>,
}

pub(super) struct Pending<'a, T>(Vec<Entry<'a, T>>);

impl<'a, T> Pending<'a, T> {
    pub(super) fn new() -> Self {
        Pending(Vec::new())
    }

    pub(super) fn len(&self) -> usize {
        self.0.len()
    }

    pub(super) fn start(&mut self, step: usize, future: impl Future<Output = T> + 'a) {
        let future = Box::pin(tokio::task::unconstrained(future));
        self.0.push(Entry { step, future, is_woken: Arc::new(IsWoken(true.into())) });
    }

    /// It may not have been polled yet, may be waiting, or may have been woken.
    pub(super) fn drop_one(&mut self, random: &mut Rng, log: &mut Log) {
        if !self.0.is_empty() {
            log.add("dropped", self.0.remove(random.usize(..self.0.len())).step);
        }
    }

    /// Polls only those that have been woken, so a wake-up that is lost shows. Returns what has finished, by its step.
    pub(super) fn settle(&mut self) -> Vec<(usize, T)> {
        let mut finished = Vec::new();
        while let Some(at) = self.0.iter().position(|it| it.is_woken.0.swap(false, SeqCst)) {
            let Entry { future, is_woken, .. } = &mut self.0[at];
            if let Poll::Ready(output) =
                future.as_mut().poll(&mut Context::from_waker(&Waker::from(Arc::clone(is_woken))))
            {
                finished.push((self.0.remove(at).step, output));
            }
        }
        finished.sort_by_key(|(step, _)| *step);
        finished
    }
}
