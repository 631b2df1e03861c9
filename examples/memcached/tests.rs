//! What `memccapable` does not try: expiry, eviction and bad input.

use std::io::BufRead;

use crate::answer::{LONGEST_LINE, answer};
use crate::cache::{Cache, LARGEST_VALUE};
use crate::duplex::Duplex;

/// `|` stands for the end of a line, in both directions.
fn talk(cache: &Cache, requests: &str) -> String {
    let (input, mut output) = (requests.replace('|', "\r\n"), Vec::new());
    let mut peer = Duplex::new(input.as_bytes(), &mut output);
    while !peer.fill_buf().unwrap().is_empty() && answer(&mut peer, cache).is_ok() {}
    drop(peer);
    String::from_utf8(output).unwrap().replace("\r\n", "|")
}

fn small() -> Cache {
    Cache::new(2 << 20)
}

fn stat(cache: &Cache, name: &str) -> usize {
    let (stats, prefix) = (talk(cache, "stats|"), format!("STAT {name} "));
    stats.split('|').find_map(|line| line.strip_prefix(&prefix)).unwrap().parse().unwrap()
}

#[test]
fn items_expire_by_relative_and_absolute_times() {
    let cache = small();
    talk(&cache, "set a 0 -1 1|a|set b 0 2592001 1|b|set c 7 3600 1|c|set d 0 99999999999 1|d|");
    assert_eq!(talk(&cache, "get a b c d|"), "VALUE c 7 1|c|VALUE d 0 1|d|END|");
    assert_eq!(talk(&cache, "touch c -1|touch c 0|get c|"), "TOUCHED|NOT_FOUND|END|");
    assert_eq!(talk(&cache, "flush_all 3600|gat -1 d|get d|"), "OK|VALUE d 0 1|d|END|END|");
    assert_eq!(stat(&cache, "bytes"), 0);
}

#[test]
fn a_version_is_not_reused_after_a_delete_or_a_flush() {
    let cache = small();
    assert_eq!(talk(&cache, "set k 0 0 1|a|gets k|"), "STORED|VALUE k 0 1 1|a|END|");
    for forget in ["delete k noreply", "flush_all noreply"] {
        let requests = format!("{forget}|cas k 0 0 1 1|b|add k 0 0 1|a|cas k 0 0 1 1|b|");
        assert_eq!(talk(&cache, &requests), "NOT_FOUND|STORED|EXISTS|");
    }
}

#[test]
fn items_that_are_not_read_are_evicted_to_stay_within_the_limit() {
    let (cache, value) = (small(), "v".repeat(100_000));
    talk(&cache, "set kept 0 0 1|k|");
    for key in 0..100 {
        let replies = talk(&cache, &format!("set {key} 0 0 100000|{value}|get kept|"));
        assert_eq!(replies, "STORED|VALUE kept 0 1|k|END|");
        assert!(stat(&cache, "bytes") <= stat(&cache, "limit_maxbytes"));
    }
    assert_eq!((stat(&cache, "curr_items"), stat(&cache, "evictions")), (21, 80));
    assert_eq!(talk(&cache, "delete 79|delete 80|"), "NOT_FOUND|DELETED|");
}

#[test]
fn bad_input_is_refused_and_the_next_request_is_answered() {
    let (key, largest) = ("k".repeat(251), "v".repeat(LARGEST_VALUE));
    let (format, too_large) = ("CLIENT_ERROR bad command line format", "SERVER_ERROR object too");
    for (bad, refusal) in [
        ("|".to_owned(), "ERROR"),
        ("bogus 1|".into(), "ERROR"),
        (format!("get a {key}|"), format),
        (format!("set {key} 0 0 9|flush_all|"), format),
        ("set b x 0 9|flush_all|".into(), format),
        ("set b 0 0 -1|".into(), format),
        ("set b 0 0 1|long|".into(), "CLIENT_ERROR bad data chunk"),
        (format!("set b 0 0 {}|{largest}v|", LARGEST_VALUE + 1), too_large),
        (format!("append a 0 0 {LARGEST_VALUE}|{largest}|"), too_large),
        (format!("get {}|", "k ".repeat(LONGEST_LINE)), "CLIENT_ERROR line too long"),
        ("incr a 1|".into(), "CLIENT_ERROR cannot increment"),
        ("incr a -1|".into(), "CLIENT_ERROR invalid numeric delta"),
    ] {
        let replies = talk(&small(), &format!("set a 0 0 1 noreply|x|{bad}get a b|"));
        let (first, rest) = replies.split_once('|').unwrap();
        assert!(first.starts_with(refusal) && rest == "VALUE a 0 1|x|END|", "{bad:.40}: {replies}");
    }
}

#[test]
fn a_request_that_is_cut_short_stores_nothing() {
    let (cache, whole) = (small(), "set k 0 0 5\r\nvalue\r\n");
    (0..whole.len()).for_each(|end| assert_eq!(talk(&cache, &whole[..end]), ""));
    assert_eq!(stat(&cache, "total_items"), 0);
}

#[test]
fn mangled_requests_leave_the_cache_sound() {
    let valid = "set a 1 0 2|42|incr a 9|append a 0 0 1 noreply|7|gets a b|cas a 0 0 1 3|x|\
                 gat -1 a|add b 0 99 0||touch b 5|decr b 1|delete b 0|flush_all 1|verbosity 1|";
    let odd = [
        "",
        " ",
        "\r\n",
        "\n",
        "-1",
        "0",
        "18446744073709551615",
        "4294967295",
        "noreply",
        "\u{e9}",
    ];
    let mut random = fastrand::Rng::with_seed(1);
    for _ in 0..3000 {
        let mut requests = valid.replace('|', "\r\n").into_bytes();
        for _ in 0..random.usize(1..6) {
            let start = random.usize(..requests.len() - 3);
            requests.splice(start..start + random.usize(..3), random.choice(odd).unwrap().bytes());
        }
        crate::fuzz::check(&requests);
    }
}
