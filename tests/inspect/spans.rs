//! `tracing` spans across switches.

use std::time::Duration;

use arachne::{Builder, task};
use support::{child, cores};
use tracing::{Instrument, Span, info_span};
use tracing_subscriber::Registry;
use tracing_subscriber::layer::{Identity, SubscriberExt};
use tracing_subscriber::registry::LookupSpan;

/// The names of the current span and its ancestors.
#[inline(never)]
fn lineage() -> Vec<&'static str> {
    let names = Span::current().with_subscriber(|(id, subscriber)| {
        let span = subscriber.downcast_ref::<Registry>().unwrap().span(id).unwrap();
        span.scope().map(|span| span.name()).collect()
    });
    names.unwrap_or_default()
}

#[test]
fn spans_stay_with_their_thread_while_others_run_on_its_worker() {
    child::isolated(&[], || {
        tracing::subscriber::set_global_default(Registry::default()).unwrap();
        support::light(cores(1, 1)).build().unwrap().run(|| {
            let _outer = info_span!("outer").entered();
            let inner = info_span!("inner").entered();
            let neighbour = arachne::spawn(|| {
                assert!(lineage().is_empty());
                let _own = info_span!("neighbour").entered();
                arachne::sleep(Duration::from_millis(1));
                lineage()
            });
            let polled =
                task::spawn(async { lineage() }.instrument(info_span!(parent: None, "task")));
            arachne::yield_now();
            assert_eq!(lineage(), ["inner", "outer"]);
            assert_eq!(neighbour.join().unwrap(), ["neighbour"]);
            assert_eq!(arachne::wait(polled).unwrap(), ["task"]);
            drop(inner);
            assert_eq!(lineage(), ["outer"]);
        });

        let unaided = support::light(cores(1, 1)).carry_spans(false).build().unwrap();
        let leaked =
            unaided.run(|| info_span!("leaks").in_scope(|| arachne::spawn(lineage).join()));
        assert_eq!(leaked.unwrap(), ["leaks"]);
    });
}

#[test]
fn an_independent_thread_has_its_own_spans_unaided() {
    child::isolated(&[], || {
        tracing::subscriber::set_global_default(Registry::default()).unwrap();
        for carries in [false, true] {
            let runtime = cores(1, 1).carry_spans(carries).independent_threads(true);
            runtime.build().unwrap().run(|| {
                let _own = info_span!("own").entered();
                assert!(arachne::spawn(lineage).join().unwrap().is_empty());
                assert_eq!(lineage(), ["own"]);
            });
        }
    });
}

#[test]
fn spans_follow_a_movable_thread() {
    #[inline(never)]
    fn enter(span: &Span) -> tracing::span::Entered<'_> {
        span.enter()
    }
    child::isolated(&[], || {
        tracing::subscriber::set_global_default(Registry::default()).unwrap();
        let runtime =
            cores(0, 3).policy(support::random_policy::RandomPolicy::new(1)).build().unwrap();
        let wander = || {
            let (span, first) =
                (info_span!(parent: None, "wanderer"), support::process::kernel_thread());
            let entered = enter(&span);
            while support::process::kernel_thread() == first {
                arachne::yield_now();
            }
            assert_eq!(lineage(), ["wanderer"]);
            std::mem::forget(entered);
        };
        // SAFETY: it uses thread-locals only in calls that are not inlined.
        unsafe { Builder::new().light().movable() }
            .spawn_on(&runtime.handle(), wander)
            .unwrap()
            .join()
            .unwrap();
    });
}

#[test]
fn a_dump_gives_the_span_and_does_not_keep_it_open() {
    child::isolated(&[], || {
        // With no layer, a registry never forgets a span.
        tracing::subscriber::set_global_default(Registry::default().with(Identity::new())).unwrap();
        cores(1, 1).build().unwrap().run(|| {
            let span = info_span!("checkout");
            let id = span.id().unwrap();
            let waiter = arachne::spawn(move || span.in_scope(arachne::block));
            support::hold_until("it is listed in its span", || {
                let dump = arachne::inspect::dump();
                let entry = dump.entries().iter().find(|it| it.id() == waiter.thread().id());
                entry.is_some_and(|it| {
                    it.span().and_then(Span::id).as_ref() == Some(&id)
                        && it.to_string().contains("; in span \"checkout\"")
                })
            });
            waiter.thread().signal();
            waiter.join().unwrap();
            support::hold_until("the span closes", || {
                tracing::dispatcher::get_default(|it| {
                    it.downcast_ref::<Registry>().unwrap().span(&id).is_none()
                })
            });
        });
    });
}

#[test]
fn a_stall_report_gives_the_span_that_a_thread_inherited() {
    child::isolated(&[], || {
        tracing::subscriber::set_global_default(Registry::default()).unwrap();
        let (report, stalls) = std::sync::mpsc::channel();
        let runtime = cores(1, 1)
            .stall_after(Duration::from_millis(20))
            .on_stall(move |stall| _ = report.send(stall.to_string()));
        let stall = move || stalls.iter().find(|it| it.contains("; in span \"checkout\""));
        let request = || arachne::scope(|scope| scope.spawn(stall).join().unwrap());
        assert!(
            runtime.build().unwrap().run(|| info_span!("checkout").in_scope(request)).is_some()
        );
    });
}
