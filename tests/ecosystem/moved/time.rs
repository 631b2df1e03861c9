use std::pin::pin;
use std::time::Duration;

use fastrand::Rng;

use super::runtime::time::{self, MissedTickBehavior};
use super::{Log, poll_once};

/// On a paused clock. tokio's timers count whole milliseconds, and its ticks are late only after five.
pub(crate) async fn timers(random: &mut Rng, log: &mut Log) {
    let now = || pick!(time::Instant::now(), time::now());
    let (began, mut length) = (now(), {
        let mut random = random.fork();
        move || Duration::from_millis(10 * random.u64(..6))
    });
    let mut ticks = time::interval(length() + Duration::from_millis(10));
    let behaviors =
        [MissedTickBehavior::Burst, MissedTickBehavior::Delay, MissedTickBehavior::Skip];
    ticks.set_missed_tick_behavior(behaviors[random.usize(..3)]);
    let mut sleep = pin!(time::sleep(length()));
    for _ in 0..30 {
        match random.u8(..9) {
            0 => time::sleep(length()).await,
            1 => log.add("timeout", time::timeout(length(), time::sleep(length())).await.is_ok()),
            2 => log.add("timeout at", time::timeout_at(began + length(), async {}).await.is_ok()),
            3 => log.add("tick", ticks.tick().await - began),
            4 => log.add(
                "limited tick",
                time::timeout(length(), ticks.tick()).await.ok().map(|it| it - began),
            ),
            5 => ticks.reset(),
            6 => sleep.as_mut().reset(now() + length() + Duration::from_millis(10)),
            7 if sleep.deadline() > now() => log.add("early", poll_once(sleep.as_mut())),
            _ => sleep.as_mut().await,
        }
        log.add("now", (now() - began, sleep.deadline() - began));
    }
}
