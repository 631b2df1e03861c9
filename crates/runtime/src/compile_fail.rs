//! Doctests of programs that must not compile. Each is paired with a program that must compile and
//! differs in one line, which shows that the failure comes from that line.

macro_rules! rejects {
    ($name:ident, good: $good:literal, bad: $bad:literal, then: $rest:literal) => {
        #[doc = concat!("```no_run\n", $good, "\n", $rest, "\n```\n")]
        #[doc = concat!("```compile_fail\n", $bad, "\n", $rest, "\n```")]
        struct $name;
    };
}

macro_rules! needs_send {
    ($($name:ident: $call:literal,)*) => {$(
        rejects!($name, good: "use std::sync::Arc as Shared;", bad: "use std::rc::Rc as Shared;", then: $call);
    )*};
}

macro_rules! needs_static {
    ($($name:ident: $call:literal,)*) => {$(
        rejects!($name, good: "static N: u8 = 1; let n = &N;", bad: "let m = 1u8; let n = &m;", then: $call);
    )*};
}

needs_send! {
    SpawnClosure: "let v = Shared::new(1); arachne::spawn(move || drop(v));",
    SpawnResult: "arachne::spawn(|| Shared::new(1));",
    TrySpawnClosure: "let v = Shared::new(1); let _ = arachne::try_spawn(move || drop(v));",
    BuilderClosure: "let v = Shared::new(1); let _ = arachne::Builder::new().spawn(move || drop(v));",
    BlockingClosure: "let v = Shared::new(1); arachne::spawn_blocking(move || drop(v));",
    RunClosure: "let v = Shared::new(1); arachne::run(|| *v);",
    RunResult: "arachne::run(|| Shared::new(1));",
    ScopedClosure: "let v = Shared::new(1); arachne::scope(|s| { s.spawn(|| *v); });",
    ScopedResult: "arachne::scope(|s| { s.spawn(|| Shared::new(1)); });",
    TaskState: "arachne::task::spawn(async { let v = Shared::new(1); async {}.await; drop(v) });",
    TaskResult: "arachne::task::spawn(async { Shared::new(1) });",
    LocalValue: "arachne::local!(static V: Shared<u8> = Shared::new(1)); V.with(|_| ());",
}

needs_static! {
    SpawnBorrow: "arachne::spawn(move || *n);",
    TrySpawnBorrow: "let _ = arachne::try_spawn(move || *n);",
    BuilderBorrow: "let _ = arachne::Builder::new().spawn(move || *n);",
    BlockingBorrow: "arachne::spawn_blocking(move || *n);",
    TaskBorrow: "arachne::task::spawn(async move { *n });",
}

rejects!(BorrowFromInsideTheScope,
    good: "let n = 1; arachne::scope(|s| {",
    bad: "arachne::scope(|s| { let n = 1;",
    then: "s.spawn(|| n + 1); });");
rejects!(HandleThatOutlivesTheScope,
    good: "fn keep<T>(_: T) {}",
    bad: "fn keep<T>(handle: T) -> T { handle }",
    then: "let _ = arachne::scope(|s| keep(s.spawn(|| ())));");
rejects!(BorrowOfALocalThatEscapes,
    good: "fn keep(n: &u8) -> u8 { *n }",
    bad: "fn keep(n: &u8) -> &u8 { n }",
    then: "arachne::local!(static N: u8 = 1); N.with(|n| keep(n));");
rejects!(MutexGuardSharesItsValue,
    good: "type Value = u8;",
    bad: "type Value = std::cell::Cell<u8>;",
    then: "fn share<T: Sync>(_: T) {} share(arachne::sync::Mutex::new(Value::default()).lock());");
rejects!(RwLockSharesItsValue,
    good: "type Value = u8;",
    bad: "type Value = std::cell::Cell<u8>;",
    then: "fn share<T: Sync>(_: T) {} share(arachne::sync::RwLock::new(Value::default()));");
rejects!(MovableWithoutUnsafe,
    good: "let _ = unsafe { arachne::Builder::new().movable() };",
    bad: "let _ = arachne::Builder::new().movable();",
    then: "");
